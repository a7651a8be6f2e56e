import contextlib
import json

import pytest
import torch
import transformers
from accelerate import Accelerator, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from tokenizers import Tokenizer, models

import torchbucket as tb
from samples import number, numbered
from support import FIXTURES, logged
from texts import corpus, opened, sizes_for, word_tokenizer
from torchbucket.integrations.transformers import Trainer, TrainerMixin, from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore")
PAIRS = [{"input_ids": [n % 7, 3], "labels": [n % 5, 1]} for n in range(12)]
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 4}


@pytest.fixture(autouse=True)
def _no_shared_state():
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def tiny_t5():
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 1, "vocab_size": 8}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def test_the_mixin_saves_the_usual_files_which_open_from_the_bucket(server, config, tmp_path):
    class Mine(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    args = transformers.Seq2SeqTrainingArguments("s3://bucket/run", save_steps=5, **QUIET)
    trainer = Mine(tiny_t5(), args=args, train_dataset=PAIRS, store_config=config)
    trainer.save_metrics("train", trainer.train(resume_from_checkpoint=True).metrics)
    trainer.save_model()
    assert args.output_dir == "s3://bucket/run"
    assert {"run/model.safetensors", "run/train_results.json"} < set(server.keys())
    assert json.loads(server.get("run/checkpoint-5/trainer_state.json"))["global_step"] == 5
    trainer.save_model("s3://bucket/final")
    tb.copy("s3://bucket/run/checkpoint-5", tmp_path, config=config)
    assert transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).config.d_model == 8
    server.take_log()
    for uri in ("s3://bucket/run", "s3://bucket/final", "s3://bucket/run/checkpoint-5"):
        model = from_pretrained(transformers.AutoModelForSeq2SeqLM, uri, config=config)
        assert torch.equal(model.shared.weight, trainer.model.shared.weight) == (uri[-1] != "5")
    assert not [request for request in logged(server, "get") if "optimizer" in request.key]
    with pytest.raises(tb.NotFoundError, match="checkpoint-4 is no whole checkpoint"):
        trainer.train("s3://bucket/run/checkpoint-4")
    with pytest.raises(tb.NotFoundError, match="other/checkpoint-5"):  # and not the run's own
        trainer.train("s3://bucket/run/other/checkpoint-5")


def test_a_tokenizer_opens_without_the_weights(server, config, tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0, "cat": 1}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    tb.copy(tmp_path, "s3://bucket/model", config=config)
    server.put({"model/model.safetensors": b"large"})
    kind = transformers.PreTrainedTokenizerFast
    assert from_pretrained(kind, "s3://bucket/model", config=config)("cat")["input_ids"] == [1]
    assert not [request for request in logged(server, "get") if "safetensors" in request.key]


def test_a_note_of_version_1_resumes_and_other_data_is_refused(tmp_path):
    def train(data):
        args = transformers.TrainingArguments(str(tmp_path), **QUIET)
        trainer = Trainer(tiny_t5(), args, train_dataset=data)
        return trainer.train(resume_from_checkpoint=True).global_step

    assert train(PAIRS) == 9
    trainer_args = transformers.TrainingArguments(str(tmp_path), save_steps=4, **QUIET)
    Trainer(tiny_t5(), trainer_args, train_dataset=PAIRS).train()
    for later in (8, 9):
        (tmp_path / f"checkpoint-{later}/trainer_state.json").unlink(missing_ok=True)
    tb.copy(FIXTURES / "frameworks-v1/torchbucket.json", tmp_path / "checkpoint-4")
    with pytest.raises(tb.DataError, match="it had 12 samples, and has 11 now"):
        train(PAIRS[1:])
    assert train(PAIRS) == 9


def test_a_prepared_loader_places_accumulates_and_skips(server, config):
    server.put(numbered(10))
    dataset = tb.ObjectDataset.from_prefix("s3://bucket/d", transform=number, config=config)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = accelerator.prepare(tb.Loader(dataset, 2, shuffle=True))
    steps, batches = [], []
    for batch in loader:
        with accelerator.accumulate():
            steps.append(accelerator.sync_gradients)
            batches.append(batch.tolist())
    assert steps == [False, True, False, True, True]
    for skip in (accelerator.skip_first_batches, skip_first_batches):
        loader.set_epoch(0)
        server.take_log()
        assert [batch.tolist() for batch in skip(loader, 3)] == batches[3:]
        assert len(logged(server, "get")) == 4
        assert loader.loader.epoch == 1
    loader.device = torch.device("meta")
    assert next(iter(loader)).is_meta


@pytest.mark.parametrize(
    "kind", [pytest.param("mixture", marks=pytest.mark.slow), "pack", "pack in epochs"]
)
def test_packed_text_trains_and_resumes_to_the_bit(server, config, small_lanes, kind):
    server.put(corpus("parquet", sizes_for(300, 30), folder="a"))
    server.put(corpus("jsonl.zst", sizes_for(60, 30), folder="b"))
    a, b = (
        opened(k, f"s3://bucket/{n}", config=config) for k, n in [("parquet", "a"), ("jsonl", "b")]
    )
    source = tb.mix({"a": a, "b": b}, epoch=40) if kind == "mixture" else b
    packed = tb.pack(source, word_tokenizer(), length=16)

    def train(output, stop_at=None):
        class Stop(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == stop_at:
                    raise InterruptedError

        transformers.set_seed(0)
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 96, "use_cache": False}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        length = {"num_train_epochs": 2} if "epochs" in kind else {"max_steps": 24}
        args = transformers.TrainingArguments(
            f"s3://bucket/{output}", save_steps=7, **length, **QUIET
        )
        data = {
            "train_dataset": packed,
            "eval_dataset": tb.pack(["w1 w2"], word_tokenizer(), length=8),
        }
        trainer = Trainer(model, args, **data, callbacks=[Stop()], store_config=config)
        with contextlib.suppress(InterruptedError):
            trainer.train(resume_from_checkpoint=True)
            assert trainer.evaluate()["eval_loss"] < 5
        trainer._bucket.wait()
        return model.state_dict()

    whole = train("whole")
    train("broken", stop_at=16)
    torch.testing.assert_close(train("broken"), whole, rtol=0, atol=0)
    assert ("_manifest" in vars(b)) is False


@pytest.mark.parametrize("pad_token", [None, "<unk>"])
def test_a_tokenizer_pads_other_data_and_leaves_packed_documents_apart(pad_token, tmp_path):
    (tokenizer := word_tokenizer()).pad_token = pad_token
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8))
    args = transformers.TrainingArguments(tmp_path, max_steps=1, **QUIET)
    packed = tb.pack(["w1 w2 w3"] * 40, tokenizer, length=8)
    trainer = Trainer(model, args, train_dataset=packed, processing_class=tokenizer)
    assert set(next(iter(trainer.get_train_dataloader()))) == {
        "input_ids",
        "labels",
        "position_ids",
    }
    if pad_token:
        padded = trainer.data_collator([{"input_ids": [6, 7]}, {"input_ids": [6]}])
        assert padded["attention_mask"].tolist() == [[1, 1], [1, 0]]
