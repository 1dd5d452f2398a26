cdef extern from "scale.h":
    void scale_in_place(object tensor)


def scale(tensor):
    scale_in_place(tensor)


cdef class Scaler:
    def __cinit__(self, tensor=None):
        if tensor is not None:
            scale_in_place(tensor)

    def __contains__(self, tensor):
        scale_in_place(tensor)

    def __lt__(self, tensor):
        scale_in_place(tensor)

    def __setattr__(self, name, tensor):
        scale_in_place(tensor)

    cpdef scale(self, tensor):
        scale_in_place(tensor)
