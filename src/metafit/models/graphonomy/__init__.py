"""Graphonomy (Gong et al., CVPR 2019): a label for each pixel, of clothes and parts of the body."""
