cdef extern from "scale.h":
    void scale_in_place(object tensor)


def scale(tensor):
    scale_in_place(tensor)


cdef class Scaler:
    def __cinit__(self, tensor=None):
        if tensor is not None:
            scale_in_place(tensor)

    cpdef scale(self, tensor):
        scale_in_place(tensor)
