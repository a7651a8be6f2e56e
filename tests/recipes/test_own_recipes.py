"""A user's subclass of `tb.Recipe`."""

import pytest
import torch

import torchbucket as tb
from torchbucket.recipes import Project
from torchbucket.recipes.config._reading import parse_config


class Sums(tb.Recipe):
    class Settings(tb.Recipe.Settings):
        size: int

    model_facts = ("in_features",)

    @classmethod
    def build(cls, name, settings, builder):
        head = cls(name, [], {"in_features": settings.size})
        return head, head.read_labelled(settings, "utf-8", builder.store)

    def read_inputs(self, source, encoding, config):
        return list(torch.eye(self.facts["in_features"]))

    def read_labelled(self, settings, encoding, config):
        data = self.read_inputs(settings.train, encoding, config)
        return tb.Task(self.name, train=data, loss=lambda model, batch: model(batch).mean())

    def predict(self, model, batch):
        return model(batch).squeeze(1)


def test_a_recipe_with_a_required_key_is_scored_without_its_config(tmp_path):
    text = f"""
        output = "{tmp_path}"
        num_workers = 0
        device = "cpu"
        model = {{name = "torch.nn:Linear", args = {{out_features = 1}}}}
        tasks.t = {{recipe = "{__name__}:Sums", size = 3}}
    """
    model = tb.load_model(Project(parse_config(text, "test")).executor.deploy(), trust=True)
    assert model.evaluate("any") == {"t/loss": pytest.approx(sum(model.predict("any")) / 3)}
    with pytest.raises(tb.ConfigError, match="size is part of the model"):
        model.evaluate("any", size=4)
    with pytest.raises(tb.ConfigError, match="task"):
        model.can_evaluate("other")
