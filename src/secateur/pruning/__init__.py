"""Makes zeros in a model's weights, and refits the rest so that it keeps its answers."""

from secateur.pruning.distillation import finetune
from secateur.pruning.driver import prune
from secateur.pruning.permutation import permute
from secateur.pruning.report import LayerReport, Report
from secateur.pruning.search import search_permutation

__all__ = ["LayerReport", "Report", "finetune", "permute", "prune", "search_permutation"]
