// The runtime's uses of TensorImpl and of dispatch keys.
#pragma once

#include "core/backend.h"
#include "core/geometry.h"

namespace fb {

// A dense tensor on a device with a back end: no subclass, wrapper, names or lazy conjugation.
inline bool is_ordinary(const at::TensorBase& tensor) {
  static constexpr c10::DispatchKeySet kOrdinary =
      keys_of_all_devices(&DeviceType::dense) | keys_of_all_devices(&DeviceType::autograd) |
      keys_of_all_devices(&DeviceType::autocast) | c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView);
  return kOrdinary.isSupersetOf(tensor.key_set()) && tensor.unsafeGetTensorImpl()->unsafe_storage();
}

// Of 16 bits or more.
inline bool is_usual_float(c10::ScalarType dtype) { return c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1; }

// PyTorch writes an inference tensor only in inference mode.
inline bool refuses_writes(const at::TensorBase& tensor) {
  return tensor.is_inference() && !c10::InferenceMode::is_enabled();
}

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->autograd_meta() && tensor._fw_grad(0).defined();
}

inline bool same_storage(const c10::Storage& a, const c10::Storage& b) {
  return a.unsafeGetStorageImpl() == b.unsafeGetStorageImpl();
}

inline bool has_python_object(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

// References to a storage other than that of its Python object, which lives as long as it does.
inline size_t holders(const c10::Storage& storage) { return storage.use_count() - has_python_object(storage); }

inline Strided strided(const at::TensorBase& tensor) { return {tensor.sizes(), tensor.strides()}; }

inline int64_t first_byte(const at::TensorBase& tensor) { return tensor.storage_offset() * tensor.itemsize(); }

// The bytes of its storage that a tensor lies in.
inline ByteRange byte_range(const at::TensorBase& tensor, int64_t span) {
  return {first_byte(tensor), first_byte(tensor) + span * int64_t(tensor.itemsize())};
}

inline ByteRange byte_range(const at::TensorBase& tensor) { return byte_range(tensor, span(strided(tensor))); }

// False once the storage has been shrunk under the tensor, as FSDP does.
inline bool fits_storage(const at::TensorBase& tensor, int64_t span) {
  return span == 0 || size_t(tensor.storage_offset() + span) * tensor.itemsize() <= tensor.storage().nbytes();
}

inline void bump_version(const at::TensorBase& tensor) {
  if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

inline c10::Storage storage_of(size_t bytes, c10::DataPtr data, c10::Allocator* allocator) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, /*resizable=*/true);
}

inline at::Tensor tensor_on(c10::Storage storage, c10::ScalarType dtype, Strided view, int64_t offset = 0) {
  const c10::DispatchKeySet keys(device_type_of(storage.device()).dense);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes, view.strides, offset);
  return tensor;
}

// Inside, ATen calls go straight to their kernels, past autograd, autocast and every mode.
struct BareDispatch : c10::impl::ForceDispatchKeyGuard {
  BareDispatch()
      : ForceDispatchKeyGuard(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                              c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}
};

}  // namespace fb
