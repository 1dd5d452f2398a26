// Hashes ops, draws, counters and outcomes into the fingerprints of their owners.
#include "speculate/audit/fingerprint.h"

namespace fb {
namespace {

void add(Word& hash, Word word) { hash = mixed(hash, word); }

}  // namespace

void Fingerprinter::add_instructions() {
  constants_.assign(record_.trace.buffers.size(), 0);
  for (; added_ < record_.instructions.size(); ++added_) {
    const Instruction& instruction = record_.instructions[added_];
    Hashes& hashes = hashes_of(instruction.owner);
    if (const Draw* const draw = instruction.as<Draw>()) add_draw(*draw, hashes);
    if (instruction.op == kNone) continue;
    const Compute* const compute = instruction.as<Compute>();
    uniform_collectives_ += !compute && instruction.owner.is_uniform();
    if (instruction.owner.is_uniform() || (compute && compute->may_repeat)) {
      name_results(instruction);
    } else {
      add_coarse(hashes, add_op(record_.trace.ops[instruction.op], hashes.exact));
    }
  }
}

// Such an op counts only where its result is used. The result's name then stands for all that it was computed from.
void Fingerprinter::name_results(const Instruction& instruction) {
  record_.for_each_use(instruction, [&](int index, bool) {
    const Value& value = record_.values[index];
    if (!value.is_symbolic || names_[index].symbolic || value.origin == Value::kRow || value.origin == Value::kNumber)
      return;
    names_[index].symbolic = value.has_contents ? mixed(1, names_.identify(value.storage)) : 1;
  });
  const Op& op = record_.trace.ops[instruction.op];
  Word name = 0;
  add_op(op, name);
  for (int view : record_.trace.outputs(op)) names_[record_.value_at(view)].symbolic = name = mixed(name, 1);
}

// Draws go into a sum of their own, since `order_of` is what compares their order.
void Fingerprinter::add_draw(const Draw& draw, Hashes& hashes) {
  Word name = mixed(mixed(word_of(draw.op), Word(draw.dtype)), ++hashes.draws);
  for (const c10::IValue& value : draw.arguments) {
    add(name, value.isScalar()      ? Number::of(value.toScalar()).word(value.isInt() ? Part::Integer : Part::Real)
              : value.isGenerator() ? word_of(value.internalToPointer())
                                    : 0);
  }
  add(name, draw.layout->count);
  names_[draw.result].symbolic = name;
  hashes.of_draws += name;
  add_coarse(hashes, word_of(draw.op));
}

void Fingerprinter::add_coarse(Hashes& hashes, Word word) {
  const Word pair = mixed(std::rotl(std::exchange(hashes.previous, word), 32), word);
  if (!record_.is_audit && pairs_.insert(pair + (&hashes - hashes_.data())).second) hashes.coarse += pair;
}

void Fingerprinter::add_counters() {
  // Ranks may have different representatives, so the number of uniform collectives must not depend on those.
  Hashes& shared = hashes_.back();
  shared.exact += uniform_collectives_;
  shared.coarse += uniform_collectives_ << 32;
  for (size_t at = 0; at < record_.values.size(); ++at) {
    const Value& value = record_.values[at];
    if (value.origin == Value::kRow && value.is_changed) add(hashes_of(value.owner).exact, name_of(at));
    if (value.origin != Value::kCounter || !(value.is_changed || value.is_symbolic)) continue;
    // This is a sum, since the order in which the watcher came upon the counters is no part of the step.
    shared.exact += mixed(word_of(value.storage.unsafeGetStorageImpl()), names_.identify(value.storage));
    ++shared.coarse;
  }
}

void Fingerprinter::add_outcome(size_t cohort, const Outcome& outcome) {
  Hashes& hashes = hashes_[cohort];
  for (Word word : outcome.words) add(hashes.exact, word);
  for (const TensorRecipe& recipe : outcome.tensors) add(hashes.exact, name_of(recipe.value));
  for (const auto& [value, dtype] : outcome.numbers) add(hashes.exact, name_of(value));
  add(hashes.exact, hashes.of_draws);
  for (Word word : outcome.coarse_words) add_coarse(hashes, word);
}

// A row's tensor is named by its place in the row, and a new one by how many its row had made before it.
Word Fingerprinter::name_of(int index) {
  if (const Word known = names_[index].symbolic) return known;
  const Value& value = record_.values[index];
  Word name = mixed(value.origin + 1, value.node != kNone ? value.node : hashes_of(value.owner).new_values++);
  add(name, value.storage.nbytes());
  if (value.has_contents) add(name, names_.identify(value.storage));
  return names_[index].symbolic = name;
}

Word Fingerprinter::add_op(const Op& op, Word& exact) {
  const Trace& trace = record_.trace;
  const auto add_view = [&](int at) {
    const View& view = trace.views[at];
    Word& constant = constants_[view.buffer];
    const int value = constant ? kNone : record_.value_at(at);
    const bool is_symbolic = value != kNone && record_.values[value].is_symbolic;
    if (!constant && !is_symbolic) constant = names_.identify(trace.buffer_of(at).storage);
    add(exact, is_symbolic ? name_of(value) : constant);
    add(exact, view.begin);
    for (size_t dim = 0; dim < view.layout->sizes.size(); ++dim)
      add(exact, std::rotl(Word(view.layout->sizes[dim]), 32) ^ view.layout->strides[dim]);
  };
  add(exact, op.signature->id);
  trace.for_each_input(op, add_view);
  std::ranges::for_each(trace.outputs(op), add_view);
  if (op.is_opaque()) {
    const OpaqueCall& call = trace.call_of(op);
    for (Word word : call.key) add(exact, word);
    for (size_t at = 0; at < call.floats.size(); ++at)
      add(exact, trace.numbers[op.operands[Op::kFloats] + at].word(Part::Real));
  }
  Word coarse = op.signature->id + 1;
  for (int at = 0; at < kMaxArguments; ++at) {
    if (op.signature->type.args[at].kind != Kind::Number) continue;
    if (at == op.listed) {
      add(exact, record_.group_number_of(op).name);
      add(coarse, 0);
      continue;
    }
    const Number& number = trace.number(op, at, 0);
    for (Part part : {Part::Integer, Part::Real, Part::Imag}) add(exact, number.word(part));
    add(coarse, (number.real == 0) + 2 * (number.real == 1));
  }
  return coarse;
}

}  // namespace fb
