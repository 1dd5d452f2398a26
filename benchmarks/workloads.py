"""Parameter shapes to benchmark on."""

from __future__ import annotations

from itertools import pairwise

Shapes = list[tuple[int, ...]]


def small(count: int = 200) -> Shapes:
    return [(64 + index % 7, 16) for index in range(count)]


def dcgan() -> Shapes:
    generator, discriminator = (100, 512, 256, 128, 64, 3), (3, 64, 128, 256, 512, 1)
    kernels = [*pairwise(generator), *zip(discriminator[1:], discriminator)]
    normalised = (*generator[1:-1], *discriminator[2:-1])
    return [*((a, b, 4, 4) for a, b in kernels), *((width,) for width in normalised for _ in ("weight", "bias"))]


def resnet50() -> Shapes:
    convolutions, channels = [(64, 3, 7)], 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        narrow, wide = 64 << stage, 256 << stage
        for _ in range(depth):
            convolutions += [(narrow, channels, 1), (narrow, narrow, 3), (wide, narrow, 1)]
            convolutions += [(wide, channels, 1)] * (channels != wide)
            channels = wide
    layers = [[(out, inputs, size, size), (out,), (out,)] for out, inputs, size in convolutions]
    return [*(shape for layer in layers for shape in layer), (1000, channels), (1000,)]


def transformer(width: int, vocabulary: int) -> Shapes:
    norm: Shapes = [(width,), (width,)]

    def linear(inputs: int, outputs: int) -> Shapes:
        return [(inputs * width, outputs * width), (outputs * width,)]

    layer = [*norm, *linear(1, 3), *linear(1, 1), *norm, *linear(1, 4), *linear(4, 1)]
    return [(vocabulary, width), (1024, width), *layer * 12, *norm]


TINY = transformer(2, 5)  # 148 tensors in 9 shapes, so small that only the host's work is left
WORKLOADS = {"small": small(), "dcgan": dcgan(), "resnet50": resnet50(), "gpt2": transformer(768, 50257)}
# Short enough for Inductor to compile a step of twenty ops.
SHORT_LISTS = {"small": small(50), "vit": transformer(384, 1000)[2:50]}
