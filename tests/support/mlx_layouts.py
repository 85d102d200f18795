"""The tensors that mlx-lm wants for a family, found by building its model lazily. Importing this loads MLX."""

import copy

from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes


def lazy_model(family):
    """mlx-lm's model for a family, with nothing evaluated."""
    config = copy.deepcopy(family.config())  # mlx-lm writes its defaults into it.
    model_class, arguments_class = _get_classes(config)
    return model_class(arguments_class.from_dict(config))


def stored_tensors(family, model):
    """The model's tensors by name, less a head that is tied to the embeddings."""
    tied = family.dimensions["tie_word_embeddings"]
    return {name: tensor for name, tensor in tree_flatten(model.parameters()) if not (tied and "lm_head" in name)}
