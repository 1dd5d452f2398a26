// What the user's code made of one representative, apart from ops: its result, and its changes to the row's objects.
#pragma once

#include "speculate/rows/containers.h"
#include "trace/data.h"

namespace fb {

// Says how to make, for any row of the cohort, the counterpart of a Python object that the step has made or passed on.
struct Recipe {
  enum Kind { kConstant, kNode, kTensor, kDTensor, kNumber, kContainer };

  Kind kind = kConstant;
  int index = kNone;  // Of the node, or into the Outcome's list for this kind.
  py::object object;  // The constant itself, the type of a tuple, or an empty container to copy.
  Container container = Container::None;
  std::vector<py::object> keys;
  std::vector<Recipe> items;
};

struct TensorRecipe {
  int value;
  c10::ScalarType dtype;
  Geometry geometry;
  int64_t begin;  // In bytes.
  int64_t version;
  int base;     // The node that autograd takes it for a view of, or kNone.
  int counter;  // Whose version counter it shares: a node, an earlier recipe (counted on from the nodes), or kNone.
  bool made_with_grad, is_inference, requires_grad;
  py::object type;
};

struct DTensorRecipe {
  Recipe local;
  py::object spec;
  int64_t version;
  int counter;  // The node whose version counter it shares, or kNone.
  bool is_inference, requires_grad;
};

// A change to one node of the row: to the items of a container, or to `.grad`, `.data` or the spec of a tensor.
struct Edit {
  enum Kind { kSetItems, kRefill, kGrad, kData, kSpec };

  Kind kind;
  int node;
  Recipe value;
};

struct Outcome {
  Recipe result;
  std::vector<Edit> edits;
  std::vector<TensorRecipe> tensors;
  std::vector<DTensorRecipe> dtensors;
  std::vector<std::pair<int, c10::ScalarType>> numbers;  // The values of the lazy numbers among the recipes.
  std::vector<std::pair<int, int64_t>> version_steps;    // A node, and by how much its version counter goes up.
  std::vector<int> dropped;                              // The nodes of the row's tensors that the edits let go of.
  Words words;                                           // All of the above, for the exact fingerprint.
  c10::SmallVector<Word, 16> coarse_words;               // The same without values, sizes and positions.
};

}  // namespace fb
