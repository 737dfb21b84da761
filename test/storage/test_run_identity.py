"""Which settings identify a run."""

import dataclasses
import json

import pytest
import yaml

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.configuration.fields import get_default
from benchmarl.models import model_config_registry
from benchmarl.storage import run_identity
from support.helpers import ROOT

RELEASED_FIELDS = ROOT / "test" / "fixtures" / "released_fields.json"


def read_saved_config():
    return yaml.safe_load((ROOT / "test/fixtures/format_4/config.yaml").read_text())


def test_the_seed_and_runtime_only_options_do_not_identify_a_run():
    saved = read_saved_config()
    before = run_identity.get_identifying_settings(saved)
    saved["seed"] = 1
    saved["experiment"]["fields"] |= {"max_n_iters": 9, "loggers": [], "train_device": "cuda"}
    assert run_identity.get_identifying_settings(saved) == before
    saved["algorithm"]["fields"]["lmbda"] = 0.5
    assert run_identity.get_identifying_settings(saved) == before | {"algorithm.lmbda": 0.5}


def test_a_field_that_an_older_run_lacks_counts_as_its_default():
    saved, older = read_saved_config(), read_saved_config()
    del older["experiment"]["fields"]["gamma"]
    for get in (run_identity.get_identifying_settings, run_identity.get_non_default_settings):
        assert get(older) == get(saved)
    chosen = run_identity.get_non_default_settings(saved)
    assert (chosen["experiment.lr"], "experiment.gamma" in chosen) == (0.01, False)


def test_canonical_json_ignores_key_order_and_whole_floats():
    assert run_identity.to_canonical_json({"b": 1.0, "a": [0.5]}) == '{"a":[0.5],"b":1}'


def test_a_field_is_compared_only_among_configs_of_one_class():
    settings = [{"model": "A", "model.size": 1}, {"model": "B", "model.size": 2}]
    assert run_identity.find_distinguishing_settings(settings) == [{"model": "A"}, {"model": "B"}]


@pytest.mark.parametrize(("name", "released"), json.loads(RELEASED_FIELDS.read_text()).items())
def test_a_users_subclass_is_named_by_the_fields_that_it_had_in_the_release(name, released):
    """If this fails, a built-in config has gained a field, which `_GAINED_FIELDS` must list."""
    section = "algorithm" if name in algorithm_config_registry else "model"
    config = (algorithm_config_registry | model_config_registry)[name]
    fields = {field.name: get_default(field) for field in dataclasses.fields(config)}

    def make_saved(fields):
        own = {"class": "mine:MyConfig", "fields": {}}
        return {
            "seed": 0,
            **dict.fromkeys(run_identity.SECTIONS, own),
            section: own | {"fields": fields},
        }

    now, then = make_saved(fields), make_saved({key: fields[key] for key in released})
    for describe in (run_identity.get_non_default_settings, run_identity.get_identifying_settings):
        assert describe(now) == describe(then)
    assert len(run_identity.get_non_default_settings(now)) == len(run_identity.SECTIONS) + len(
        released
    )
