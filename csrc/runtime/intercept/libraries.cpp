#include "intercept/libraries.h"

#include "intercept/overrides.h"

namespace fb::extensions {
namespace {

// Address ranges, by where they end.
using Ranges = std::map<uintptr_t, uintptr_t>;

struct Library {
  std::string path;
  Ranges mapped, data, read_only;
};

struct Libraries {
  std::vector<std::string> symbols, folders;
  unsigned long long loads = 0;  // the loader's own count, when it was last asked
  std::set<std::pair<std::string, uintptr_t>> examined;
  size_t extensions = 0;
  Ranges mapped, data, read_only;
};

Libraries& libraries = *new Libraries;

bool lies_in(const Ranges& ranges, const void* address) {
  const auto found = ranges.upper_bound(reinterpret_cast<uintptr_t>(address));
  return found != ranges.end() && found->second <= reinterpret_cast<uintptr_t>(address);
}

uintptr_t page_of(uintptr_t address) { return address - address % sysconf(_SC_PAGESIZE); }

Library read_segments(const dl_phdr_info& info) {
  Library library{info.dlpi_name};
  for (int at = 0; at < info.dlpi_phnum; ++at) {
    const auto& segment = info.dlpi_phdr[at];
    const uintptr_t begin = info.dlpi_addr + segment.p_vaddr, end = begin + segment.p_memsz;
    if (segment.p_type == PT_LOAD) library.mapped[end] = begin;
    if (segment.p_type == PT_LOAD && segment.p_flags & PF_W) library.data[begin + segment.p_filesz] = begin;
    // The loader protects only whole pages of this segment.
    if (segment.p_type == PT_GNU_RELRO) library.read_only[page_of(end)] = begin;
  }
  return library;
}

std::vector<Library> newly_loaded() {
  struct Search {
    unsigned long long known_loads = libraries.loads;
    std::vector<Library> found;
  } search;
  const auto visit = [](dl_phdr_info* info, size_t, void* given) {
    Search& own = *static_cast<Search*>(given);
    if (info->dlpi_adds == own.known_loads) return 1;
    libraries.loads = info->dlpi_adds;
    const bool is_program = info->dlpi_name[0] == '\0';
    if (!is_program && libraries.examined.emplace(info->dlpi_name, info->dlpi_addr).second)
      own.found.push_back(read_segments(*info));
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  return std::move(search.found);
}

bool is_extension(const std::string& path) {
  std::error_code ignored;
  const std::string real = std::filesystem::weakly_canonical(path, ignored);
  if (std::ranges::any_of(libraries.folders, [&](const std::string& folder) { return real.starts_with(folder); }))
    return false;
  void* const handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return false;
  // An extension's handle is never closed, so that its addresses stay its own.
  if (std::ranges::any_of(libraries.symbols, [&](const std::string& name) { return dlsym(handle, name.c_str()); }))
    return true;
  dlclose(handle);
  return false;
}

}  // namespace

void describe(std::vector<std::string> symbols, std::vector<std::string> folders) {
  libraries.symbols = std::move(symbols);
  libraries.folders = std::move(folders);
}

size_t count() {
  for (Library& library : newly_loaded()) {
    if (!is_extension(library.path)) continue;
    ++libraries.extensions;
    expect_registrations();  // its static initialisers have run
    libraries.mapped.merge(library.mapped);
    libraries.data.merge(library.data);
    libraries.read_only.merge(library.read_only);
  }
  return libraries.extensions;
}

bool contain(const void* address) { return lies_in(libraries.mapped, address); }

// Python has the loader fill in all imports at once.
__attribute__((no_sanitize_address)) std::vector<void**> imports_of(const void* function) {
  std::vector<void**> slots;
  for (const auto& [end, begin] : libraries.data) {
    for (uintptr_t word = (begin + sizeof(void*) - 1) / sizeof(void*); word < end / sizeof(void*); ++word) {
      void** const slot = reinterpret_cast<void**>(word * sizeof(void*));
      if (*slot == function) slots.push_back(slot);
    }
  }
  return slots;
}

void overwrite(void** slot, void* value) {
  const auto protect = [&](int access) {
    if (!lies_in(libraries.read_only, slot)) return;
    void* const page = reinterpret_cast<void*>(page_of(reinterpret_cast<uintptr_t>(slot)));
    TORCH_CHECK(mprotect(page, 1, access) == 0, "an extension's table of functions cannot be written");
  };
  protect(PROT_READ | PROT_WRITE);
  *slot = value;
  protect(PROT_READ);
}

}  // namespace fb::extensions
