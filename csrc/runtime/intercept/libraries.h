// Finds the loaded libraries, other than torch's and ours, whose code can reach a tensor's memory by itself.
#pragma once

namespace fb::extensions {

// A library is an extension if it, or one that it links, defines one of the `symbols`, and if it lies outside the
// `folders`. All functions here need the GIL.
void describe(std::vector<std::string> symbols, std::vector<std::string> folders);

// How many have been loaded so far. This costs next to nothing unless the process has loaded a library since.
size_t count();

// True for an address in the code or the data of one that has been counted.
bool contain(const void* address);

// The words in which such libraries keep the address of a function that they import.
std::vector<void**> imports_of(const void* function);

// Writes a pointer, even into a table that such a library has declared constant.
void overwrite(void** slot, void* value);

}  // namespace fb::extensions
