"""The fused attention kernels, by name."""

from fxdp._torch.names import find

attention_backend = find("torch._fused_sdp_choice")
flash_attention = find("torch._scaled_dot_product_flash_attention")
efficient_attention = find("torch._scaled_dot_product_efficient_attention")
