"""Ready tasks, the config file that puts them together, and deployed models."""

from torchbucket.recipes._assemble import Project, peek_at
from torchbucket.recipes._deployed import DeployedModel, load_model
from torchbucket.recipes._recipe import Recipe
from torchbucket.recipes.config._reading import override, read_config
from torchbucket.recipes.config._recorded import read_run_config, store_in
from torchbucket.recipes.config._schema import config_schema
from torchbucket.recipes.vision._idx import read_idx_pair
