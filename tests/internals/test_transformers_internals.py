"""What internals/transformers.py and internals/bitsandbytes.py assume of those libraries."""

import inspect
from pathlib import Path

import pytest
import torch
import transformers
from helpers import greedy, load, random_ids
from transformers import GenerationMixin, PreTrainedModel, initialization

from kimi_k3.internals import transformers as internals
from kimi_k3.internals.bitsandbytes import avoid_failing_cpu_kernel


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_the_overridden_methods_have_the_signatures_that_we_expect():
    ours = parameters(internals.LoadingHooks._load_pretrained_model)
    assert parameters(PreTrainedModel._load_pretrained_model) == ours
    assert parameters(GenerationMixin._prepare_cache_for_generation)[1:3] == ["generation_config", "model_kwargs"]
    assert parameters(GenerationMixin._prepare_generation_config) == ["self", "generation_config", "kwargs"]
    assert parameters(GenerationMixin._prefill)[1:4] == ["input_ids", "generation_config", "model_kwargs"]
    assert {"input_ids", "generation_config", "inputs_tensor"} < set(parameters(GenerationMixin._assisted_decoding))


@pytest.mark.parametrize(
    ("options", "hooks"),
    [({}, ["prepare_cache", "prefill"]), ({"prompt_lookup_num_tokens": 2}, ["prepare_cache", "checking_drafts"])],
)
def test_generate_calls_the_hooks(checkpoint, options, hooks):
    model, called = load(checkpoint(), backend="torch"), []
    for name in "prepare_cache", "prefill", "checking_drafts":
        method = getattr(model, name)
        setattr(model, name, lambda *args, name=name, method=method: called.append(name) or method(*args))
    output = greedy(model, random_ids(1, 4), 2, return_dict_in_generate=True, **options)
    assert called == hooks and output[internals.CACHE_KEY].get_seq_length() == 5


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("_is_user_defined", "generation/utils.py"),
        ("_is_hf_initialized", "initialization.py"),
        ("_hf_peft_config_loaded", "integrations/peft.py"),
        ("_tp_plan", "distributed/mixin.py"),
        ("_ep_plan", "distributed/mixin.py"),
        ("_fsdp_plan", "distributed/mixin.py"),
    ],
)
def test_transformers_still_reads_the_attributes_that_we_set(name, file):
    assert name in (Path(transformers.__file__).parent / file).read_text()


def test_an_optional_file_may_be_missing(tmp_path):
    (tmp_path / "there.json").touch()
    assert internals.find_optional_file(tmp_path, "there.json") and not internals.find_optional_file(
        tmp_path, "no.json"
    )


def test_a_skipped_parameter_is_not_initialised():
    parameter = torch.nn.Parameter(torch.ones(2))
    internals.skip_initialization(parameter)
    initialization.zeros_(parameter)
    assert parameter.all()


def test_the_attention_implementation_and_a_models_own_adapter_are_seen(checkpoint):
    from peft import LoraConfig

    model = load(checkpoint(), backend="torch", attn_implementation="eager")
    assert internals.attention_implementation(model.base_model.config) == "eager"
    assert not internals.has_own_adapter(model)
    model.add_adapter(LoraConfig(target_modules=["q_proj"]))
    assert internals.has_own_adapter(model)


def test_a_pipeline_makes_itself_known_to_a_processor():
    assert "AutoProcessor.from_pretrained(processor, _from_pipeline=" in inspect.getsource(transformers.pipelines)
    assert internals.is_loaded_by_pipeline({"_from_pipeline": "image-text-to-text"})


def test_bitsandbytes_has_the_switch_for_its_cpu_kernel():
    from bitsandbytes.nn import Linear4bit

    fitting, odd = Linear4bit(64, 32), Linear4bit(64, 33)
    assert hasattr(odd, "support_avx512bf16_for_cpu")
    for layer in fitting, odd:
        layer.support_avx512bf16_for_cpu = True
        avoid_failing_cpu_kernel(layer)
    assert fitting.support_avx512bf16_for_cpu and not odd.support_avx512bf16_for_cpu


def test_a_derived_generation_config_has_a_mark_that_can_be_cleared():
    config = transformers.GenerationConfig.from_model_config({"top_k": 3})
    assert internals.clear_derived_flag(config) and not internals.clear_derived_flag(config)
    assert "_from_model_config" not in config.to_json_string()
