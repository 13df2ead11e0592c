"""timm: the smallest member of each family."""

from functools import partial
from typing import Any

import timm

from sweeps.architectures.subject import Subject, on_images


def classifier(name: str, size: int | None = None, **settings: Any) -> Subject:
    return on_images(timm.create_model(name, num_classes=5, **settings), size)


def shallow(name: str, size: int = 64, **settings: Any) -> Subject:
    return classifier(name, size, img_size=size, **{"depth": 2} | settings)


_ANY_SIZE = """
    convnextv2_atto cs3darknet_s dla46_c edgenext_xx_small efficientvit_b0 ese_vovnet19b_slim_dw fasternet_t0
    fastvit_t8 focalnet_tiny_srf ghostnetv2_100 hgnetv2_b0 hrnet_w18_small inception_next_atto lcnet_035
    mambaout_femto mixnet_s mobilenetv4_conv_small mobileone_s0 mobilevit_xxs mobilevitv2_050 poolformerv2_s12
    pvt_v2_b0 repghostnet_050 repvit_m0_9 resnest14d resnetblur18 rexnet_100 skresnet18 starnet_s050
    swiftformer_xs test_byobnet test_efficientnet_evos test_efficientnet_gn test_nfnet tf_efficientnet_lite0
    tf_mobilenetv3_small_minimal_100 tiny_vit_5m_224
"""
_ONE_SIZE = {
    "coat_lite_tiny": 224, "crossvit_9_240": 240, "eca_botnext26ts_256": 256, "efficientformerv2_s0": 224,
    "efficientvit_m0": 224, "eca_halonext26ts": 256, "gcvit_xxtiny": 224, "levit_128s": 224,
    "maxvit_pico_rw_256": 256, "pit_ti_224": 224, "shvit_s1": 224, "visformer_tiny": 224,
}  # fmt: skip
_SHALLOW = """
    beit_base_patch16_224 cait_xxs24_224 convit_tiny deit_tiny_distilled_patch16_224 tnt_s_patch16_224
    vit_relpos_small_patch16_224 vit_tiny_patch16_224 xcit_nano_12_p16_224
"""

SUBJECTS = {
    **{name: partial(classifier, name) for name in _ANY_SIZE.split()},
    **{name: partial(classifier, name, size) for name, size in _ONE_SIZE.items()},
    **{name: partial(shallow, name) for name in _SHALLOW.split()},
    "gmlp_ti16_224": partial(classifier, "gmlp_ti16_224", 64, img_size=64),
    "eva02_tiny_patch14_224": partial(shallow, "eva02_tiny_patch14_224", 56),
    "vit_of_any_size": partial(classifier, "vit_tiny_patch16_224", depth=2, dynamic_img_size=True),
    "swinv2_tiny": partial(classifier, "swinv2_tiny_window8_256", 128, img_size=128, depths=(2, 2, 2, 2)),
    "hiera_tiny": partial(classifier, "hiera_tiny_224", 224, embed_dim=16, stages=(1, 1, 2, 1)),
    "mvitv2_tiny": partial(classifier, "mvitv2_tiny", 64, img_size=64),
    "davit_tiny": partial(classifier, "davit_tiny", embed_dims=(32,) * 4, num_heads=(2,) * 4),
    "twins_svt": partial(classifier, "twins_svt_small", depths=[2, 2, 2, 2], embed_dims=[16, 16, 32, 32]),
}
