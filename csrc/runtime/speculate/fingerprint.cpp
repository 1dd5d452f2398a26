#include "speculate/fingerprint.h"

namespace fb {
namespace {

void add(Fingerprint& print, Word word) { print.whole = mixed(print.whole, word); }

}  // namespace

void Fingerprinter::add_ops() {
  constants_.assign(trace_.buffers.size(), 0);
  for (size_t op = 0; op < trace_.ops.size(); ++op) add_op(trace_.ops[op], prints[speculation_.owners[op]]);
}

void Fingerprinter::add_counters() {
  for (Speculation::Memory& memory : speculation_.memories) {
    if (memory.origin == Speculation::Memory::kRow && memory.changed) add(prints[memory.owner], name_of(memory));
    if (!memory.other_value) continue;
    // A sum, since the order in which the watcher came upon them is no part of the step.
    prints.back().whole += mixed(word_of(memory.storage.unsafeGetStorageImpl()), identify(memory.storage));
    ++prints.back().coarse_hash;
  }
}

void Fingerprinter::add_outcome(size_t cohort, const Outcome& outcome) {
  for (Word word : outcome.words) add(prints[cohort], word);
  for (const TensorRecipe& recipe : outcome.tensors) add(prints[cohort], name_of(speculation_.memories[recipe.memory]));
  prints[cohort].coarse_hash = mixed(prints[cohort].coarse_hash, outcome.coarse_hash);
}

Word Fingerprinter::name_of(Speculation::Memory& memory) {
  if (memory.name) return memory.name;
  Word name =
      mixed(memory.origin + 1, memory.origin == Speculation::Memory::kRow ? memory.node : counts_[memory.owner]++);
  name = mixed(name, memory.storage.nbytes());
  return memory.name = memory.has_value ? mixed(name, identify(memory.storage)) : name;
}

void Fingerprinter::add_view(int at, Fingerprint& print) {
  const View& view = trace_.views[at];
  const c10::Storage& storage = trace_.buffers[view.buffer].storage;
  Speculation::Memory* const memory = speculation_.find(storage);
  Word& constant = constants_[view.buffer];
  if (!constant && !(memory && memory->symbolic)) constant = identify(storage);
  add(print, memory && memory->symbolic ? name_of(*memory) : constant);
  add(print, view.begin);
  for (size_t dim = 0; dim < view.layout->sizes.size(); ++dim) {
    add(print, std::rotl(Word(view.layout->sizes[dim]), 32) ^ view.layout->strides[dim]);
  }
}

void Fingerprinter::add_op(const Op& op, Fingerprint& print) {
  add(print, op.signature->id);
  print.coarse_hash = mixed(print.coarse_hash, op.signature->id);
  trace_.for_each_input(op, [&](int view) { add_view(view, print); });
  add_view(op.output, print);
  for (int at = 0; at < kMaxArguments; ++at) {
    if (op.signature->type.args[at].kind != Kind::Number) continue;
    const Number& number = trace_.number(op, at, 0);
    for (Part part : {Part::Integer, Part::Real, Part::Imag}) add(print, number.word(part));
    print.coarse_hash = mixed(print.coarse_hash, (number.real == 0) + 2 * (number.real == 1));
  }
}

}  // namespace fb
