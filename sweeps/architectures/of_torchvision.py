"""torchvision: classification, segmentation, detection, video and optical flow."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models

from sweeps.architectures.subject import ANY, BATCH, BATCH_AND_AREA, Calling, Subject, on_images

_FEW = {"num_classes": 5}
_NO_BACKBONE = {"weights_backbone": None}


def classifier(name: str, size: int | None = None, **settings: Any) -> Subject:
    return on_images(models.get_model(name, **_FEW, **settings), size)


def detector(name: str, **settings: Any) -> Subject:
    """Only the best few detections are compared, since rounding decides the order of the rest."""

    def best(model: nn.Module, image: Tensor) -> list[Tensor]:
        found = model([image])[0]
        return [
            value[:2] / 100 if key in ("boxes", "keypoints") else value[:2] for key, value in found.items()
        ]

    model = models.get_model(name, **_FEW, **_NO_BACKBONE, **settings)
    calls = [(torch.rand(3, *size),) for size in ((100, 120), (130, 90))]
    subject = Subject(Calling(model, best), calls, ({1: ANY, 2: ANY},))
    for path, module in model.named_modules():
        if hasattr(module, "score_thresh"):
            module.score_thresh = 0.0
        if path.endswith(("cls_logits", "cls_score")):
            module.weight.data *= 8
        if path.endswith("mask_fcn_logits"):  # logits in the thousands would leave their sigmoid to rounding
            module.weight.data /= 100
    return subject


def ssdlite() -> Subject:
    """Its last feature maps are single pixels, which a batch of one gives no statistics for."""
    model = models.get_model("ssdlite320_mobilenet_v3_large", **_FEW, **_NO_BACKBONE, score_thresh=0.0)
    Subject(Calling(model, lambda model, images: model(list(images))), [(torch.rand(3, 3, 99, 99),)], None)
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and module.bias is not None and module.out_channels % 5 == 0:
            module.weight.data *= 8
    calls = [(torch.rand(3, *size),) for size in ((100, 120), (130, 90))]
    subject = Subject(nn.Identity(), calls, ({1: ANY, 2: ANY},))
    subject.model = Calling(model, lambda model, x: [v[:2] / 100 for v in model([x])[0].values()]).eval()
    return subject


def video(name: str) -> Subject:
    calls = [(torch.randn(shape),) for shape in ((2, 3, 4, 32, 48), (1, 3, 6, 40, 32))]
    return Subject(models.get_model(name, **_FEW), calls, ({0: ANY, 2: ANY, 3: ANY, 4: ANY},))


def video_swin() -> Subject:
    model = models.video.SwinTransformer3d([2, 4, 4], 16, [2, 2], [2, 2], [2, 4, 4], **_FEW)
    return Subject(model, [(torch.randn(n, 3, 8, 32, 32),) for n in (2, 1)], (BATCH,))


def raft() -> Subject:
    model = Calling(models.get_model("raft_small"), lambda model, a, b: model(a, b, num_flow_updates=2)[-1])
    calls = [(torch.rand(shape), torch.rand(shape)) for shape in ((2, 3, 128, 136), (1, 3, 144, 128))]
    return Subject(model, calls, (BATCH_AND_AREA,) * 2)


_SMALL_IMAGES = {"min_size": 96, "max_size": 128}
_FEW_PROPOSALS = {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 4, **_SMALL_IMAGES}
_ANY_SIZE = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s mnasnet0_5 mobilenet_v2
    mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1
"""
_SEGMENTERS = "deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large"
_SWIN = {"patch_size": [4, 4], "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": [4, 4]}
_V2 = {
    "block": models.swin_transformer.SwinTransformerBlockV2,
    "downsample_layer": models.swin_transformer.PatchMergingV2,
}

SUBJECTS = {
    **{name: partial(classifier, name) for name in _ANY_SIZE.split()},
    **{name: partial(classifier, name, **_NO_BACKBONE) for name in _SEGMENTERS.split()},
    **{
        name: partial(classifier, name, aux_logits=False, init_weights=False)
        for name in ("googlenet", "inception_v3")
    },
    "vit": lambda: on_images(models.VisionTransformer(32, 8, 2, 2, 32, 64, **_FEW), 32),
    "swin": lambda: on_images(models.SwinTransformer(**_SWIN, **_FEW)),
    "swin_v2": lambda: on_images(models.SwinTransformer(**_SWIN, **_V2, **_FEW)),
    "maxvit": lambda: on_images(models.MaxVit((64, 64), 16, 4, [16, 32], [1, 1], 8, 0.0, **_FEW), 64),
    "faster_rcnn": partial(detector, "fasterrcnn_mobilenet_v3_large_fpn", **_FEW_PROPOSALS),
    "mask_rcnn": partial(detector, "maskrcnn_resnet50_fpn", **_FEW_PROPOSALS),
    "keypoint_rcnn": partial(detector, "keypointrcnn_resnet50_fpn", num_keypoints=3, **_FEW_PROPOSALS),
    "retinanet": partial(detector, "retinanet_resnet50_fpn", **_SMALL_IMAGES),
    "fcos": partial(detector, "fcos_resnet50_fpn", **_SMALL_IMAGES),
    "ssd": partial(detector, "ssd300_vgg16"),
    "ssdlite": ssdlite,
    **{name: partial(video, name) for name in ("mc3_18", "r2plus1d_18")},
    "swin3d": video_swin,
    "raft": raft,
}
