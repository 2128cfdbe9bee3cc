"""Compiles a trained nnU-Net's whole pipeline into one module. See docs/segmentation.md."""

from kiln.nnunet._folder import compile

__all__ = ["compile"]
