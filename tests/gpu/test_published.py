"""Published architectures from torchvision and timm, with random weights, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.resnet import randomised
from tests.support.miniatures import export
from tests.support.oracle import relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]

IMAGE, CLIP = (3, 224, 224), (3, 16, 112, 112)
NO_BACKBONE = {"weights_backbone": None}
# By name: the shape of a sample, and the options that make it.
TORCHVISION = {
    **dict.fromkeys(("alexnet", "vgg11_bn", "squeezenet1_1", "resnext50_32x4d", "densenet121"), (IMAGE, {})),
    **dict.fromkeys(("mobilenet_v3_large", "mnasnet1_0", "shufflenet_v2_x1_0", "regnet_y_400mf"), (IMAGE, {})),
    **dict.fromkeys(("efficientnet_b0", "efficientnet_v2_s"), (IMAGE, {})),
    "convnext_tiny": (IMAGE, {"layer_scale": 0.2}),
    "googlenet": (IMAGE, {"transform_input": True, "aux_logits": False, "init_weights": False}),
    "inception_v3": ((3, 299, 299), {"transform_input": True, "aux_logits": False, "init_weights": False}),
    **dict.fromkeys(
        ("fcn_resnet50", "deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large"), (IMAGE, NO_BACKBONE)
    ),
    **dict.fromkeys(("r3d_18", "mc3_18", "r2plus1d_18"), (CLIP, {})),
    "s3d": ((3, 16, 224, 224), {}),
}
TIMM = (
    *(
        "resnet26d",
        "seresnext26d_32x4d",
        "ecaresnet26t",
        "resnest14d",
        "res2net50_26w_4s",
        "skresnet18",
        "resnetblur18",
    ),
    *("resnetv2_50x1_bit", "resnet50_gn", "nf_resnet26", "dm_nfnet_f0", "tf_efficientnet_b0", "mixnet_s", "rexnet_100"),
    *("ghostnet_100", "mobilenetv4_conv_small", "mobileone_s0", "repvgg_a0", "convnextv2_atto", "inception_next_atto"),
    *("poolformer_s12", "focalnet_tiny_srf", "convmixer_768_32", "cspdarknet53", "dla34", "dpn68", "ese_vovnet19b_dw"),
    *("hrnet_w18_small", "legacy_xception", "tresnet_m", "hgnetv2_b0", "fasternet_t0", "starnet_s1", "regnetz_005"),
)


@pytest.mark.parametrize("name", [*TORCHVISION, *TIMM])
def test_agrees_with_pytorch(server, load, name):
    # They are in the networks extra, which only a machine with a GPU installs.
    import timm
    import torchvision

    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    (shape, options), device = TORCHVISION.get(name, (IMAGE, {})), "cuda" if torch.cuda.is_available() else "cpu"
    model = torchvision.models.get_model(name, **options) if name in TORCHVISION else timm.create_model(name)
    with torch.no_grad():
        # Many start with scales of zero, which would hide whole blocks.
        for parameter in (each for each in model.parameters() if each.abs().max() < 1e-3):
            parameter.uniform_(0.05, 0.2)
    x = (torch.randn(2, *shape) * torch.tensor([1, 2]).view(2, *[1] * len(shape))).to(device)
    model = randomised(model.to(device), torch.cat([x, x.flip(1) + 0.5]))
    # Every third goes through the default exporter, which is slow. The export's batch is 1, and the call's 2.
    exported = export(model, x[:1], dynamo=[*TORCHVISION, *TIMM].index(name) % 3 == 0)
    (single,), (expected,) = tree_leaves(model(x)), tree_leaves(model.double()(x.double()))
    (half,) = tree_leaves(model.half()(x.half())) if device == "cuda" else (None,)
    for dtype, precision, theirs, least, factor in (
        ("float32", "direct", single, 1e-4, 3),
        # Three TF32 products err about six times as much as float32, on sums of a few hundred terms.
        ("float32", "full", single, 3e-4, 10),
        ("float16", "full", half, 5e-3, 3),
    ):
        if theirs is not None:
            # An untrained network magnifies each rounding, in PyTorch too.
            allowed = max(least, factor * relative_error(theirs.cpu().numpy(), expected.cpu().numpy()))
            net = load(server.client, exported, dtype=dtype, precision=precision, tuning="off")
            y = net(x.cpu().numpy().astype(dtype))
            error = relative_error(y, expected.cpu().numpy())
            print(f"{name} in {dtype}, {precision}: error {error:.1e}, of {allowed:.1e} allowed")
            assert error <= allowed
            assert dtype == "float16" or relative_error(y[0], y[1]) > 10 * allowed
            assert np.isfinite(y).all()
