"""Quantised convolutions: in eager against PyTorch's own, and compiled or as TOSA against that eager."""

import pytest
import torch
import torch.nn.functional as F
from support.cpu_kernels import forced
from support.memory import sanitised
from torch import nn
from torch.export import Dim

import scaledmm
from scaledmm import targets
from scaledmm.cli.main import main
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.errors import InputError, UnsupportedProgramError

LAYERS = {
    "3 x 3": lambda: (nn.Conv2d(64, 40, 3, padding=1), (2, 64, 13, 11)),
    "uneven": lambda: (nn.Conv2d(300, 7, (2, 3), (3, 2), (3, 0), (2, 1), bias=False), (1, 300, 6, 8)),
    "strided pixels": lambda: (nn.Conv2d(32, 33, 1, 2, 1), (2, 32, 5, 6)),
    "1-d": lambda: (nn.Conv1d(20, 8, 3, 2, 1), (1, 20, 5)),
    "pixels": lambda: (nn.Conv2d(32, 8, 1), (1, 32, 3, 3)),
    "same": lambda: (nn.Conv2d(16, 8, (2, 3), padding="same"), (16, 4, 5)),
    "reflected": lambda: (nn.Conv1d(16, 8, 3, padding=2, padding_mode="reflect"), (2, 16, 5)),
}


class Each(nn.ModuleList):
    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


class Residual(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.convolutions = nn.ModuleList(nn.Conv2d(width, width, size, padding=size // 2) for size in (3, 1))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(3))
        for norm in self.norms:
            for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
                tensor.data.uniform_(0.5, 1.5)

    def forward(self, x):
        x = F.max_pool2d(self.norms[0](self.stem(x)).relu_(), 3, 2, 1)
        y = self.norms[2](self.convolutions[1](F.relu6(self.norms[1](self.convolutions[0](x)))))
        return (y + x).relu().view(x.shape[0], -1)


def side_by_side(*names):
    torch.manual_seed(0)
    layers, shapes = zip(*(LAYERS[name]() for name in names), strict=True)
    return Each(layers).requires_grad_(False), tuple(map(torch.randn, shapes))


def rounded_by_pixel(x, axis):
    """To int8, with a scale for each 32 channels."""
    blocks = [(block, block.abs().amax(axis, keepdim=True) / 127) for block in x.split(32, axis)]
    return torch.cat([(block / step).round() * step for block, step in blocks], axis)


def distance(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def assert_equal(got, wanted):
    for one, other in zip(got, wanted, strict=True):
        torch.testing.assert_close(one, other, rtol=1e-5, atol=1e-5)


def rows_of(model):
    return [(call["op"], call["kernel"].split()[0]) for call in model._executable.folder.manifest.calls]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_eager_is_pytorch_s_convolution_of_the_rounded_operands(name):
    (original,), (x,) = side_by_side(name)
    quantised = scaledmm.quantize(original, "mxint8a8")
    assert 0 < distance(quantised.weight, original.weight) < 0.01 and quantised.stride == original.stride
    original.weight.copy_(quantised.weight)
    assert quantised(x).is_contiguous()
    assert_equal([quantised(x)], [original(rounded_by_pixel(x, 1 - original.weight.ndim))])


def test_what_stays_as_it_is_and_bad_input():
    left = [nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, groups=2), nn.ConvTranspose2d(32, 32, 3), nn.Conv3d(32, 32, 1)]
    quantised = scaledmm.quantize(Each([*left, nn.Conv2d(16, 4, 3)]), "fp8")
    assert list(map(type, quantised[:4])) == list(map(type, left))
    with pytest.raises(InputError, match=r"is \[1, 15, 5, 5\]; it must be \[batch, 16, height, width\]"):
        quantised[4](torch.ones(1, 15, 5, 5))
    with pytest.raises(RuntimeError, match="smaller than the filter"):
        quantised[4](torch.ones(1, 16, 2, 5))


def test_calibration_brings_unseen_images_nearer():
    torch.manual_seed(0)
    model = Residual().eval().requires_grad_(False)
    unseen, *samples = torch.randn(5, 4, 3, 16, 16)
    plain, calibrated = (scaledmm.quantize(model, "mxfp4a8", calibration=each) for each in (None, samples))
    assert distance(calibrated(unseen), model(unseen)) < 0.8 * distance(plain(unseen), model(unseen))


@pytest.mark.always("avx2-mxint8a8")
@pytest.mark.parametrize(
    "isa, recipe",
    [
        ("avx2", "mxint8a8"),
        ("avx512-vnni", "mxint8a8"),
        ("avx512-bf16", "mxfp8"),
        ("avx2", "mxfp4"),
        ("neon-i8mm emulated", "mxfp6a8"),
    ],
)
def test_the_kernel_reads_the_image_and_stays_in_its_buffers(isa, recipe):
    module, inputs = side_by_side("uneven", "strided pixels", "1-d")
    quantised = scaledmm.quantize(module, recipe)
    with sanitised(), forced(isa) as target:
        model = scaledmm.compile(quantised, inputs, target=target, threads=1)
    assert rows_of(model) == [("quantised_convolution", isa.split()[0])] * 3
    assert_equal(model(*inputs), quantised(*inputs))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernels, recipe", [("tuned", "mxint8a8"), ("tuned", "fp8"), ("portable", "mxint8a8")])
def test_dynamic_sizes(kernels, recipe):
    torch.manual_seed(0)
    quantised = scaledmm.quantize(nn.Conv2d(20, 8, 3, (1, 2), 1), recipe)
    dynamic = (dict.fromkeys((0, 2, 3), Dim.AUTO),)
    program = torch.export.export(quantised, (torch.randn(3, 20, 5, 7),), dynamic_shapes=dynamic)
    with sanitised():
        model = scaledmm.compile(program, kernels=kernels)
    for batch, height, width in (2, 2, 3), (2, 17, 20):
        x = torch.randn(batch, 20, height, width)
        assert_equal([model(x)], [quantised(x)])


def test_channels_stay_last_between_convolutions():
    program = torch.export.export(scaledmm.quantize(Residual().eval(), "mxint8a8"), (torch.randn(2, 3, 9, 9),))
    text = pipeline.read(program, Options(targets.resolve("cpu"), "tuned")).text()
    assert text.count("aten.permute") == 3 and "rsqrt" not in text  # in, for the shortcut, and out


def test_a_constant_keeps_the_layout_that_its_view_needs():
    class Positioned(nn.Sequential):
        def forward(self, x):
            return super().forward(x).flatten(1) + self.table.permute(0, 3, 1, 2).contiguous().view(1, -1)

    torch.manual_seed(0)
    module, x = Positioned(nn.Conv2d(16, 4, 1)).requires_grad_(False), torch.randn(1, 16, 2, 3)
    module.register_buffer("table", torch.randn(1, 2, 3, 4))
    quantised = scaledmm.quantize(module, "mxint8a8")
    assert_equal([scaledmm.compile(quantised, (x,))(x)], [quantised(x)])


def test_a_read_by_strides_does_not_see_that_channels_stay_last():
    class Strided(nn.Sequential):
        def forward(self, x):
            return super().forward(x).permute(0, 2, 3, 1).as_strided((4,), (1,))

    with pytest.raises(UnsupportedProgramError, match="as_strided reads memory by a layout"):
        scaledmm.compile(scaledmm.quantize(Strided(nn.Conv2d(16, 4, 1)), "fp8"), (torch.ones(1, 16, 2, 3),))


@pytest.mark.exhaustive
def test_a_buffer_keeps_a_convolution_s_result():
    class Remembering(nn.Sequential):
        def forward(self, x):
            self.seen.add_(super().forward(x))
            return self.seen * 2

    torch.manual_seed(0)
    module, x = Remembering(nn.Conv2d(16, 4, 1)).requires_grad_(False), torch.randn(1, 16, 2, 3)
    module.register_buffer("seen", torch.zeros(1, 4, 2, 3))
    quantised = scaledmm.quantize(module, "mxint8a8")
    model = scaledmm.compile(torch.export.export(quantised, (x,)))
    assert_equal([model(x), model(x)], [quantised(x), quantised(x)])


@pytest.mark.exhaustive
def test_a_gpu_multiplies_the_patches_on_its_matrix_units():
    (layer,), inputs = side_by_side("1-d")
    report = scaledmm.verify(scaledmm.quantize(layer, "mxfp8"), inputs, target="a100", interpret=True)
    assert report.ok, report
    assert [(row.kind, "portable" in row.kernel) for row in report.rows if row.kernel] == [("matmul", False)]


@pytest.mark.always("mxint8a8-cpu")
@pytest.mark.parametrize(
    "recipe, target, dtype",
    [
        ("mxint8a8", "cpu", torch.float32),
        ("mxfp8", "cpu", torch.bfloat16),
        ("nvfp4", "cpu", torch.float32),
        pytest.param("mxint8a8", "vulkan", torch.float32, marks=pytest.mark.vulkan),
    ],
)
def test_verify_follows_a_residual_block(recipe, target, dtype):
    torch.manual_seed(0)
    quantised = scaledmm.quantize(Residual().eval().to(dtype), recipe)
    report = scaledmm.verify(quantised, (torch.randn(2, 3, 9, 9).to(dtype),), target=target)
    assert report.ok, report
    is_direct = target == "cpu" and recipe != "nvfp4"
    kinds = [row.kind for row in report.rows if row.layer.startswith("convolutions") and row.kernel]
    assert kinds == ["quantised_convolution" if is_direct else "matmul", "matmul"]


@pytest.mark.always("mxfp4")
@pytest.mark.parametrize("recipe, count", [("mxfp4", 3), ("mxfp6", 3), ("mxfp8", 3), ("mxint8", 0), ("mxint8a8", 0)])
def test_tosa_in_the_reference_model(recipe, count, tmp_path):
    module, inputs = side_by_side("uneven", "strided pixels", "1-d", "3 x 3")
    quantised = scaledmm.quantize(module, recipe, layers={"3": "fp8"})
    program = torch.export.export(quantised, inputs)
    report = scaledmm.verify(program, inputs, tosa=True)
    assert report.ok, report
    scaledmm.save_program(program, tmp_path / "layers.pt2")
    assert main(["compile", str(tmp_path / "layers.pt2"), "--emit", "tosa", "-o", str(tmp_path / "layers.mlir")]) == 0
    assert (tmp_path / "layers.mlir").read_text().count("tosa.conv2d_block_scaled") == count
