"""The fused attention kernels, by name."""

from fxdp._torch.names import Feature, find

attention_backend = find("torch._fused_sdp_choice", Feature.OPTIONAL, instead=lambda *args, **kwargs: None)
flash_attention = find("torch._scaled_dot_product_flash_attention", Feature.OPTIONAL)
efficient_attention = find("torch._scaled_dot_product_efficient_attention", Feature.OPTIONAL)
