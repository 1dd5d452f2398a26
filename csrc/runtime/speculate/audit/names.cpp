// Hashes the contents of constants on the CPU, and the calls that made those on a device.
#include "speculate/audit/names.h"

#include "trace/results.h"

namespace fb {

Word Names::of_argument(const c10::IValue& value, bool reads) {
  Word name = 0;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) name = mixed(name + 1, of_argument(item, reads));
  } else if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    name = mixed(reads ? mixed(identify(tensor.storage()), tensor.storage_offset()) : 0, Word(tensor.scalar_type()));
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

Word Names::of_contents(const c10::Storage& storage) {
  c10::Storage on_host = storage;
  if (!storage.device().is_cpu()) {
    const BareDispatch bare;
    on_host = bytes_of(storage).cpu().storage();
  }
  return std::hash<std::string_view>()({static_cast<const char*>(on_host.data()), on_host.nbytes()});
}

// Memory that is not the speculation's does not change, so its address names it. There are two exceptions on the CPU.
// A storage with one holder is a frozen copy or a wrapped number, and torch makes some tiny ones unseen by the
// recorder.
Word Names::identify(const c10::Storage& storage) {
  const int value = record_.find(storage);
  if (value != kNone && record_.values[value].is_symbolic && (*this)[value].symbolic) return entries_[value].symbolic;
  const Word address = word_of(storage.unsafeGetStorageImpl());
  if (storage.device().is_cpu())
    return value != kNone || storage.nbytes() <= 16 || storage.unique() ? of_contents(storage) : address;
  if (value != kNone) return (*this)[value].history;
  const auto found = frozen.find(storage.unsafeGetStorageImpl());
  return found == frozen.end() ? address : found->second.second;
}

c10::SmallVector<Word, 1> Names::of_call(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  bool has_device =
      std::ranges::any_of(arguments, [](const c10::IValue& x) { return x.isDevice() && !x.toDevice().is_cpu(); });
  for_each_tensor(arguments, [&](const at::Tensor& tensor) { has_device |= !tensor.is_cpu(); });
  if (!has_device) return {};
  const auto list = std::ranges::find_if(arguments, &c10::IValue::isList);
  c10::SmallVector<Word, 1> names(op.foreach ? list->toListRef().size() : 1, word_of(&op));
  for (const c10::IValue& argument : arguments) {
    const bool per_item = op.foreach && argument.isList() && argument.toListRef().size() == names.size();
    for (size_t at = 0; at < names.size(); ++at) {
      names[at] =
          mixed(names[at], of_argument(per_item ? argument.toListRef()[at] : argument, op.access != Access::Metadata));
    }
  }
  return names;
}

}  // namespace fb
