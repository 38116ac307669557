"""Runs DETR (Carion et al., 2020) with its published COCO weights. It does not train."""
