// Names what the values of a speculation hold, so that two speculations can be compared. Two names are equal only if
// the contents would be.
#pragma once

#include "speculate/ir/record.h"

namespace fb {

class Names {
 public:
  struct Entry {
    Word symbolic = 0;  // The name of a symbolic value, once the fingerprinter or a gather has given it one.
    // Reading a device's memory would make the host wait. So a constant there is named by the calls that made it.
    Word history = 0;
  };

  explicit Names(const Record& record) : record_(record) {}

  Entry& operator[](size_t value) {
    if (entries_.size() <= value) entries_.resize(std::max<size_t>(2 * value, 128));
    return entries_[value];
  }

  // For memory that is the same for all rows.
  Word identify(const c10::Storage& storage);
  static Word of_contents(const c10::Storage& storage);
  // For a call that is about to run at once. It gives a name for each item of a foreach op, one name for another op,
  // and none if the call involves no device.
  c10::SmallVector<Word, 1> of_call(const Operator& op, c10::ArrayRef<c10::IValue> arguments);

  // The histories of the copies that recorded ops read in place of a constant that has changed since.
  ska::flat_hash_map<const c10::StorageImpl*, std::pair<c10::Storage, Word>> frozen;

 private:
  Word of_argument(const c10::IValue& value, bool reads);

  const Record& record_;
  std::vector<Entry> entries_;
};

}  // namespace fb
