#include "speculate/fingerprint.h"

namespace fb {
namespace {

void add(Fingerprint& print, Word word) { print.whole = mixed(print.whole, word); }

}  // namespace

void Fingerprinter::add_ops() {
  constants_.assign(trace_.buffers.size(), 0);
  for (size_t op = 0; op < trace_.ops.size(); ++op) add_op(trace_.ops[op], prints[trial_.owners[op]]);
}

void Fingerprinter::add_counters() {
  for (Trial::Memory& memory : trial_.memories) {
    if (memory.origin == Trial::Memory::kRow && memory.changed) add(prints[memory.owner], name_of(memory));
    if (!memory.other_value) continue;
    // A sum, since the order in which the watcher came upon them is no part of the step.
    prints.back().whole += mixed(word_of(memory.storage.unsafeGetStorageImpl()), identify(memory.storage));
    ++prints.back().outline;
  }
}

void Fingerprinter::add_outcome(size_t share, const Outcome& outcome) {
  for (Word word : outcome.words) add(prints[share], word);
  for (const TensorRecipe& recipe : outcome.tensors) add(prints[share], name_of(trial_.memories[recipe.memory]));
  prints[share].outline = mixed(prints[share].outline, outcome.outline);
}

Word Fingerprinter::name_of(Trial::Memory& memory) {
  if (memory.name) return memory.name;
  Word name = mixed(memory.origin + 1, memory.origin == Trial::Memory::kRow ? memory.node : counts_[memory.owner]++);
  name = mixed(name, memory.storage.nbytes());
  return memory.name = memory.has_value ? mixed(name, identify(memory.storage)) : name;
}

void Fingerprinter::add_place(int at, Fingerprint& print) {
  const Place& place = trace_.places[at];
  const c10::Storage& storage = trace_.buffers[place.buffer].storage;
  Trial::Memory* const memory = trial_.find(storage);
  Word& constant = constants_[place.buffer];
  if (!constant && !(memory && memory->symbolic)) constant = identify(storage);
  add(print, memory && memory->symbolic ? name_of(*memory) : constant);
  add(print, place.begin);
  for (size_t dim = 0; dim < place.form->sizes.size(); ++dim) {
    add(print, std::rotl(Word(place.form->sizes[dim]), 32) ^ place.form->strides[dim]);
  }
}

void Fingerprinter::add_op(const Op& op, Fingerprint& print) {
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

}  // namespace fb
