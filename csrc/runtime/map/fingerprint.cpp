// Hashes all that a trial did to each share, in terms that are the same for every row of a class.
#include "core/tensors.h"
#include "map/mapping.h"

namespace fb {
namespace {

Word hash_of_contents(const c10::Storage& storage) {
  c10::Storage on_host = storage;
  if (!storage.device().is_cpu()) {
    const BareDispatch bare;
    on_host = bytes_of(storage).cpu().storage();
  }
  return std::hash<std::string_view>()({static_cast<const char*>(on_host.data()), on_host.nbytes()});
}

class Fingerprinter {
 public:
  explicit Fingerprinter(Mapping& mapping)
      : trial_(mapping.trial),
        trace_(*mapping.trace),
        prints_(mapping.shares.size() + 1),
        counts_(mapping.shares.size()),
        names_(trial_.memories.size()),
        constants_(trace_.buffers.size()) {
    for (size_t op = 0; op < trace_.ops.size(); ++op) add_op(trace_.ops[op], prints_[trial_.owners[op]]);
    for (Trial::Memory& memory : trial_.memories) {
      if (memory.origin == Trial::Memory::kRow && memory.changed) add(prints_[memory.owner], name_of(memory));
      if (memory.original) add(prints_.back(), hash_of_contents(memory.storage)), ++prints_.back().outline;
    }
    for (size_t share = 0; share < mapping.shares.size(); ++share) {
      const Outcome& outcome = mapping.outcomes[share];
      for (Word word : outcome.words) add(prints_[share], word);
      for (const TensorRecipe& recipe : outcome.tensors) add(prints_[share], name_of(trial_.memories[recipe.memory]));
      prints_[share].outline = mixed(prints_[share].outline, outcome.outline);
    }
  }

  std::vector<Fingerprint> take() { return std::move(prints_); }

 private:
  static void add(Fingerprint& print, Word word) { print.whole = mixed(print.whole, word); }

  Word name_of(const Trial::Memory& memory) {
    Word& name = names_[&memory - trial_.memories.data()];
    if (name) return name;
    name = mixed(memory.origin + 1, memory.origin == Trial::Memory::kRow ? memory.node : counts_[memory.owner]++);
    name = mixed(name, memory.storage.nbytes());
    return name = memory.has_value ? mixed(name, hash_of_contents(memory.storage)) : name;
  }

  void add_place(int at, Fingerprint& print) {
    const Place& place = trace_.places[at];
    const c10::Storage& storage = trace_.buffers[place.buffer].storage;
    const Trial::Memory* const memory = trial_.find(storage);
    Word& constant = constants_[place.buffer];
    // A storage that only the trace holds is a frozen copy. Torch makes some small ones where no trial sees that.
    if (!constant && !(memory && memory->symbolic)) {
      const bool small = storage.device().is_cpu() && storage.nbytes() <= 16;
      constant =
          memory || small || storage.unique() ? hash_of_contents(storage) : word_of(storage.unsafeGetStorageImpl());
    }
    add(print, memory && memory->symbolic ? name_of(*memory) : constant);
    add(print, place.begin);
    for (size_t dim = 0; dim < place.form->sizes.size(); ++dim) {
      add(print, std::rotl(Word(place.form->sizes[dim]), 32) ^ place.form->strides[dim]);
    }
  }

  void add_op(const Op& op, Fingerprint& print) {
    add(print, op.signature->id);
    print.outline = mixed(print.outline, op.signature->id);
    trace_.for_each_input(op, [&](int place) { add_place(place, print); });
    add_place(op.output, print);
    for (int at = 0; at < kMaxArguments; ++at) {
      if (op.signature->type.args[at].kind != Kind::Number) continue;
      const Number& number = trace_.number(op, at, 0);
      for (Part part : {Part::Integer, Part::Real, Part::Imag}) add(print, number.word(part));
      print.outline = mixed(print.outline, (number.real == 0) + 2 * (number.real == 1));
    }
  }

  Trial& trial_;
  const Trace& trace_;
  std::vector<Fingerprint> prints_;
  std::vector<int> counts_;      // of each share's new memories so far
  std::vector<Word> names_;      // by memory
  std::vector<Word> constants_;  // by buffer
};

}  // namespace

std::vector<Fingerprint> fingerprints(Mapping& mapping) { return Fingerprinter(mapping).take(); }

}  // namespace fb
