"""What a model's folder says about turning a text into a vector, or a pair into a score."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hookhost_pooling import modules as files
from hookhost_pooling.families import FAMILIES, classifies
from hookhost_pooling.modules import Mode, activation_name, kind_of, read
from hookspecs import ConfigError
from hookspecs.model_files import Module, read_json, read_modules

LONGEST = 2**31 - 1
"""A tokenizer without a limit says 1e30."""


class Dense(NamedTuple):
    name: str
    inputs: int
    outputs: int
    activation: str = "Identity"
    bias: bool = True
    residual: str | None = None
    """If the input is added: the name of the matrix that it takes when the widths differ."""


class LayerNorm(NamedTuple):
    name: str
    width: int


@dataclass(frozen=True)
class Normalize:
    pass


class Activate(NamedTuple):
    activation: str


Step = Dense | LayerNorm | Normalize | Activate


@dataclass
class Recipe:
    model: files.ModelFile
    transformer: files.TransformerFile
    tokenizer: files.TokenizerFile
    modes: list[Mode]
    include_prompt: bool = True
    steps: list[Step] = field(default_factory=list)
    """What follows the pooling."""
    scores: bool = False
    """Whether it is a cross-encoder, which gives one number for a pair of texts."""
    max_length: int | None = None

    @property
    def message(self) -> files.Modality | None:
        """Set if a text goes through the chat template."""
        return self.transformer.modality_config.get("message")


def read_recipe(folder: Path) -> Recipe:
    config, listed = read(folder / "config.json", files.ConfigFile), read_modules(folder)
    encoder = config.model_type in FAMILIES
    if config.is_causal is False and not encoder:
        raise ConfigError("config.json: is_causal is false, and this family attends only causally")
    transformer = min(folder.glob("sentence_*_config.json"), default=folder / "none")
    recipe = Recipe(
        read(folder / "config_sentence_transformers.json", files.ModelFile, optional=True),
        read(transformer, files.TransformerFile, optional=True),
        read(folder / "tokenizer_config.json", files.TokenizerFile, optional=True),
        ["mean" if encoder else "lasttoken"],
    )
    if encoder or listed:
        limit = recipe.transformer.max_seq_length or recipe.tokenizer.model_max_length
        recipe.max_length = int(min(limit, LONGEST))
    if listed and (kind_of(listed[0]), listed[0].path) != ("Transformer", ""):
        raise ConfigError("modules.json must begin with a Transformer, in the model's own folder")

    if listed[1:]:
        _add_modules(recipe, folder, listed[1:])
        recipe.scores = recipe.model.model_type == "CrossEncoder"
    elif encoder and classifies(config.architectures):
        _add_classifier(recipe, folder, config)
    if recipe.scores:
        if recipe.message:
            raise ConfigError("a cross-encoder that reads a chat template is not supported")
        named = recipe.model.activation_fn or config.sentence_transformers.get("activation_fn")
        named = named or config.sbert_ce_default_activation_function or "torch.nn.Sigmoid"
        recipe.steps.append(Activate(activation_name(str(named))))
    if (name := recipe.model.default_prompt_name) and name not in recipe.model.prompts:
        raise ConfigError(f"default_prompt_name is {name!r}, which is not among the prompts")
    return recipe


def _add_classifier(recipe: Recipe, folder: Path, config: files.ConfigFile) -> None:
    _require_one_label(config.num_labels or len(config.id2label or range(2)))
    family = FAMILIES[config.model_type].parse(read_json(folder / "config.json"))
    (first, second), width = family.head_names, family.hidden_size
    recipe.modes, recipe.scores = ["cls"], True
    recipe.steps = [Dense(first, width, width, "Tanh"), Dense(second, width, 1)]


def _add_modules(recipe: Recipe, folder: Path, modules: list[Module]) -> None:
    pooling, *rest = modules
    if kind_of(pooling) != "Pooling":
        raise ConfigError(
            f"modules.json: only Pooling can follow the Transformer, not {pooling.type}"
        )
    settings = read(folder / pooling.path / "config.json", files.PoolingFile)
    recipe.modes, recipe.include_prompt = settings.modes, settings.include_prompt
    recipe.steps = [_step(folder / module.path / "config.json", module) for module in rest]
    if recipe.model.model_type == "CrossEncoder":
        widths = [step.outputs for step in recipe.steps if isinstance(step, Dense)]
        _require_one_label(widths[-1] if widths else 0)


def _step(file: Path, module: Module) -> Step:
    match kind_of(module):
        case "Normalize":
            read(file, files.NormalizeFile, optional=True)
            return Normalize()
        case "LayerNorm":
            return LayerNorm(f"{module.path}.norm", read(file, files.LayerNormFile).dimension)
        case "Dense":
            dense = read(file, files.DenseFile)
            shape = dense.in_features, dense.out_features
            activation = activation_name(dense.activation_function)
            residual = f"{module.path}.residual" if dense.use_residual else None
            return Dense(f"{module.path}.linear", *shape, activation, dense.bias, residual)
    raise ConfigError(
        f"modules.json: {module.type} is not supported; only Dense, LayerNorm and Normalize can "
        "follow the Pooling"
    )


def _require_one_label(labels: int) -> None:
    if labels != 1:
        raise ConfigError(f"this classifier has {labels} labels, and a reranker must have one")
