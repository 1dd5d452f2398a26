// A foreach call becomes one op whose operands are columns.
#include "core/tensors.h"
#include "record/record.h"
#include "record/sharing.h"
#include "trace/results.h"

namespace fb {
namespace {

constexpr size_t kColumnsToCompare = 8;

void add_row(Column& column, const at::Tensor& tensor, const Layout* layout) {
  column.rows.push_back({tensor.storage(), first_byte(tensor), layout});
  column.canonical &= layout->canonical;
  column.distinct &= layout->distinct;
  column.elements += layout->count;
  column.least = std::min(column.least, layout->count);
}

class ListRecorder {
 public:
  ListRecorder(const Signature& signature, c10::ArrayRef<Argument> args, size_t width)
      : trace_(Trace::get()), signature_(signature), args_(args), width_(width) {}

  bool record(std::vector<at::Tensor>& results) {
    const int destination = signature_.destination;
    if (Trace::idle()) trace_.layouts.trim();
    if (!check_numbers() || !prepare_scalars()) return false;
    trace_.prepare_to_append(destination < 0 ? nullptr : args_[destination].list[0], signature_.device);
    if (!trace_.takes_columns) return false;
    if (!find_columns() || !check_shapes()) {
      for (int view : found_) trace_.drop_if_unused(view);
      return false;
    }
    for (size_t at = 0; at < args_.size(); ++at) {
      const Argument& arg = args_[at];
      if (arg.tensor) op_.operands[at] = trace_.view_of(*arg.tensor, trace_.layouts.of({}));
      if (arg.tensor || !arg.list.empty()) continue;
      op_.operands[at] = trace_.numbers.size();
      if (arg.numbers.empty()) {
        trace_.numbers.push_back(arg.number);
      } else {
        op_.listed = at;
        trace_.numbers.insert(trace_.numbers.end(), arg.numbers.begin(), arg.numbers.end());
      }
    }
    op_.output = destination < 0 ? make_results(results) : op_.operands[destination];
    op_.site = events::current_site();
    trace_.append(op_);
    for (size_t row = 0; destination >= 0 && row < width_; ++row) bump_version(*args_[destination].list[row]);
    return true;
  }

 private:
  const Column& column_at(int view) const { return trace_.columns[trace_.buffer_of(view).column]; }

  bool check_numbers() const {
    for (const Argument& arg : args_) {
      const auto alike = [&](const Number& number) { return number.type == arg.numbers[0].type; };
      if (arg.strange || arg.items || !std::ranges::all_of(arg.numbers, alike)) return false;
    }
    // Whether `alpha` is 1 is part of the signature, which was found for the first item.
    if (signature_.op->unit >= 0 && !args_[signature_.op->unit].numbers.empty()) return false;
    for (const Slot& slot : signature_.slots) {
      const Argument& arg = args_[slot.position];
      const auto fits = [&](const Number& number) { return number.fits(slot); };
      if (!(arg.numbers.empty() ? fits(arg.number) : std::ranges::all_of(arg.numbers, fits))) return false;
    }
    return true;
  }

  bool prepare_scalars() const {
    for (const Argument& arg : args_) {
      if (!arg.tensor) continue;
      if (arg.tensor->dim() > 0 || check_storage(*arg.tensor, 1)) return false;
      trace_.prepare(*arg.tensor, trace_.layouts.of({}), false);
    }
    return true;
  }

  bool find_columns() {
    for (size_t at = 0; at < args_.size(); ++at) {
      if (args_[at].list.empty()) continue;
      const int known = trace_.find_buffer(args_[at].list[0]->storage());
      op_.operands[at] = known == kNone ? new_column(at) : old_column(at, trace_.buffers[known]);
      if (op_.operands[at] == kNone) return false;
      found_.push_back(op_.operands[at]);
    }
    const auto is_listed = [&](const Argument& arg) {
      const int buffer = arg.tensor ? trace_.find_buffer(arg.tensor->storage()) : kNone;
      return buffer != kNone && trace_.buffers[buffer].column != kNone;
    };
    return std::ranges::none_of(args_, is_listed);
  }

  C10_ALWAYS_INLINE bool is_like_the_first(const at::Tensor& tensor, size_t position) const {
    ArgType type;
    return !type_of(tensor, grad_mode_, type) && type == signature_.type.args[position] &&
           (int(position) != signature_.destination || inference_mode_ || !tensor.is_inference());
  }

  int old_column(size_t position, const Buffer& buffer) const {
    if (buffer.column == kNone || trace_.columns[buffer.column].width != width_) return kNone;
    const int view = trace_.regions[buffer.region].first_view;
    if (trace_.views[view].dtype != signature_.type.args[position].dtype) return kNone;
    const Column::Row* row = trace_.columns[buffer.column].rows.data();
    for (const at::Tensor* tensor : args_[position].list) {
      if (!is_like_the_first(*tensor, position) || !same_storage(tensor->storage(), row->storage) ||
          first_byte(*tensor) != row->shift || !Layouts::equal(strided(*tensor), *row->layout)) {
        return kNone;
      }
      ++row;
    }
    return view;
  }

  int new_column(size_t position) {
    Column column{width_};
    column.rows.reserve(width_);
    const Column::Row* const guide = found_.empty() ? nullptr : column_at(found_[0]).rows.data();
    for (const at::Tensor* tensor : args_[position].list) {
      if (!is_like_the_first(*tensor, position)) return kNone;
      const Layout* layout = guide ? guide[column.rows.size()].layout : nullptr;
      if (!layout || !Layouts::equal(strided(*tensor), *layout)) layout = trace_.layouts.of(strided(*tensor));
      if (check_storage(*tensor, layout->span)) return kNone;
      add_row(column, *tensor, layout);
    }
    const Layout* const shape = shape_of(column);
    return trace_.add_column(std::move(column), shape, signature_.type.args[position].dtype, false);
  }

  const Layout* shape_of(const Column& column) const {
    if (column.rows[0].layout->sizes.empty()) return trace_.layouts.of({});
    const auto suits = [&](int view) {
      return trace_.buffer_of(view).column != kNone && column_at(view).has_sizes_of(column);
    };
    for (int view : found_) {
      if (suits(view)) return trace_.views[view].layout;
    }
    for (size_t back = 1; back <= std::min(kColumnsToCompare, trace_.views.size()); ++back) {
      if (suits(trace_.views.size() - back)) return trace_.views[trace_.views.size() - back].layout;
    }
    return trace_.list_shape();
  }

  bool check_shapes() {
    for (int view : found_) {
      const Layout* const shape = trace_.views[view].layout;
      if (!shape_ || shape_->sizes.empty()) shape_ = shape;
      if (shape != shape_ && !shape->sizes.empty() && !trace_.join_list_shapes(view, first_array_)) return false;
      if (first_array_ == kNone && !shape->sizes.empty()) first_array_ = view;
      canonical_ &= column_at(view).canonical;
    }
    if (signature_.even_list && (!canonical_ || found_.size() > 1)) return false;
    if (signature_.shape == ShapeRule::Reduce) return column_at(found_[0]).least >= signature_.min_numel;
    if (signature_.destination < 0) return true;
    const int written = op_.operands[signature_.destination];
    return trace_.views[written].layout == shape_ && column_at(written).distinct;
  }

  const Layout* result_layout(size_t row) const {
    if (signature_.shape == ShapeRule::Reduce || first_array_ == kNone) return trace_.layouts.of({});
    const Layout* const first = column_at(first_array_).rows[row].layout;
    if (canonical_) return first;
    std::array<Strided, kMaxArguments> operands;
    for (size_t at = 0; at < args_.size(); ++at) {
      if (!args_[at].list.empty()) operands[at] = *column_at(op_.operands[at]).rows[row].layout;
    }
    return trace_.layouts.of(result_geometry(signature_.stride_rule, first->sizes, operands, signature_.stride_inputs));
  }

  int make_results(std::vector<at::Tensor>& results) const {
    Column column{width_};
    column.rows.reserve(width_);
    results.reserve(width_);
    for (size_t row = 0; row < width_; ++row) {
      const Layout* const layout = result_layout(row);
      add_row(column, results.emplace_back(unallocated_tensor(*layout, signature_.dtype, signature_.device)), layout);
    }
    const Layout* const shape = signature_.shape == ShapeRule::Reduce ? trace_.layouts.of({}) : shape_;
    return trace_.add_column(std::move(column), shape, signature_.dtype, true);
  }

  Trace& trace_;
  const Signature& signature_;
  const c10::ArrayRef<Argument> args_;
  const size_t width_;
  const bool grad_mode_ = c10::GradMode::is_enabled(), inference_mode_ = c10::InferenceMode::is_enabled();
  Op op_{.signature = &signature_, .width = int(width_)};
  c10::SmallVector<int, kMaxArguments> found_;  // the views of its lists
  const Layout* shape_ = nullptr;
  int first_array_ = kNone;
  bool canonical_ = true;
};

}  // namespace

bool record_list(Operator& op, c10::ArrayRef<Argument> args, c10::ArrayRef<c10::IValue> options, size_t width,
                 std::vector<at::Tensor>& results) {
  if (width < 2 || speculation || !Trace::get().takes_columns) return false;
  const events::Stopwatch recording;
  c10::SmallVector<Argument, kMaxArguments> first;
  for (const Argument& arg : args) first.push_back(arg.item(0));
  const Reason* reason = nullptr;
  const Signature* const signature = identify(op, first, options, reason);
  if (reason || signature->divisor >= 0) return false;
  if (signature->shape != ShapeRule::Broadcast && signature->shape != ShapeRule::Reduce) return false;
  if (!signature->dims.empty() || signature->keepdim) return false;
  return ListRecorder(*signature, args, width).record(results);
}

}  // namespace fb
