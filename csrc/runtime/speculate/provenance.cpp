#include "speculate/provenance.h"

#include "core/tensors.h"
#include "record/plain.h"

namespace fb {
namespace {

Word name_of_argument(Speculation& speculation, const c10::IValue& value, bool reads) {
  Word name = 0;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef())
      name = mixed(name + 1, name_of_argument(speculation, item, reads));
  } else if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    name = mixed(reads ? mixed(name_of_values(speculation, tensor.storage()), tensor.storage_offset()) : 0,
                 Word(tensor.scalar_type()));
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) name = mixed(mixed(name, tensor.size(dim)), tensor.stride(dim));
  } else if (value.isScalar()) {
    const Number number = Number::of(value.toScalar());
    name = Word(number.type);
    for (Part part : {Part::Integer, Part::Real, Part::Imag}) name = mixed(name, number.word(part));
  } else {
    name = std::hash<std::string>()(c10::str(value));
  }
  return name;
}

}  // namespace

Word name_of_contents(const c10::Storage& storage) {
  c10::Storage on_host = storage;
  if (!storage.device().is_cpu()) {
    const BareDispatch bare;
    on_host = bytes_of(storage).cpu().storage();
  }
  return std::hash<std::string_view>()({static_cast<const char*>(on_host.data()), on_host.nbytes()});
}

// Memory that is not the speculation's does not change. On the CPU a storage with one holder is a frozen copy or a
// wrapped number, and torch makes some small ones where no speculation sees that.
Word name_of_values(Speculation& speculation, const c10::Storage& storage) {
  const Speculation::Memory* const memory = speculation.find(storage);
  if (storage.device().is_cpu()) {
    return memory || storage.nbytes() <= 16 || storage.unique() ? name_of_contents(storage)
                                                                : word_of(storage.unsafeGetStorageImpl());
  }
  const auto frozen = speculation.frozen.find(storage.unsafeGetStorageImpl());
  return memory                               ? memory->history
         : frozen != speculation.frozen.end() ? frozen->second.history
                                              : word_of(storage.unsafeGetStorageImpl());
}

c10::SmallVector<Word, 1> names_of_call(Speculation& speculation, const Operator& op,
                                        c10::ArrayRef<c10::IValue> arguments) {
  bool has_device =
      std::ranges::any_of(arguments, [](const c10::IValue& x) { return x.isDevice() && !x.toDevice().is_cpu(); });
  for_each_tensor(arguments, [&](const at::Tensor& tensor) { has_device |= !tensor.is_cpu(); });
  if (!has_device) return {};
  const auto list = std::ranges::find_if(arguments, &c10::IValue::isList);
  c10::SmallVector<Word, 1> names(op.foreach ? list->toListRef().size() : 1, word_of(&op));
  for (const c10::IValue& argument : arguments) {
    const bool per_item = op.foreach && argument.isList() && argument.toListRef().size() == names.size();
    for (size_t at = 0; at < names.size(); ++at) {
      names[at] = mixed(names[at], name_of_argument(speculation, per_item ? argument.toListRef()[at] : argument,
                                                    op.access != Access::Metadata));
    }
  }
  return names;
}

}  // namespace fb
