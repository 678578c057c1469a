"""The options in a published model's JSON file, of which each must be understood."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from minidl.support.errors import FileError

# These say where a model came from, how its text is tokenised, or how another library runs it. None changes its logits.
_INERT = re.compile(
    r"""_.* | .*_token_id | .*_version | .*_processor_type | feature_extractor_type | (processor|tokenizer)_class
    | model_type | (torch_)?dtype | transformers\.js_config | is_llama_config | pretraining_tp | initializer_range
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params | sbert_ce_.* | prefix
    | use_cache | gradient_checkpointing | chunk_size_feed_forward | torchscript | use_bfloat16 | tf_legacy_loss
    | return_dict.* | output_(attentions|hidden_states|past|scores) | reorder_and_upcast_attn | n_ctx | summary_.*
    | directionality | pooler_.* | encoder_stride | do_sample | temperature | top_[kp] | typical_p | (min|max)_length
    | num_(beams|beam_groups|return_sequences) | .*_penalty | .*no_repeat_ngram_size | early_stopping
    | remove_invalid_values | bad_words_ids | .*suppress_tokens | predict_special_tokens | max_sequence_length
    | unsloth_fixed""",
    re.VERBOSE,
)
REQUIRED: Any = object()


class Options:
    """Hands out a file's options, and afterwards refuses any that nothing asked for. A null counts as left out."""

    def __init__(self, values: Mapping[str, Any], file: str) -> None:
        self.values, self.file = {name: value for name, value in values.items() if value is not None}, file
        self.nulls = values.keys() - self.values.keys()
        self.asked: set[str] = set()

    def get(self, name: str, kind: Any, default: Any = REQUIRED) -> Any:
        """Return an option, which must be of the type `kind`."""
        self.asked.add(name)
        if name not in self.values:
            if default is REQUIRED:
                raise FileError(f"{self.file} does not give {name}, which this model needs.")
            return default
        try:
            return msgspec.convert(self.values[name], kind)
        except ValueError as error:
            raise self.unsupported(name, f"{error}.") from None

    def choice(self, name: str, meanings: Mapping[str, Any], default: str = REQUIRED) -> Any:
        """Return what an option's value means."""
        if (value := self.get(name, str, default)) not in meanings:
            raise self.unsupported(name, f"It has {', '.join(meanings)}.")
        return meanings[value]

    def require(self, **only: Any) -> None:
        """Raise unless these options are left out or have these values."""
        for name, value in only.items():
            if self.get(name, Any, value) != value:
                raise self.unsupported(name, f"It has only {value!r}.")

    def refuse_the_rest(self) -> None:
        """Raise if an option was not asked for, and is not known to be without effect."""
        for name in self.values:
            if name not in self.asked and not _INERT.fullmatch(name):
                raise self.unsupported(name, "If that changes no result, remove it from a copy of the folder.")

    def unsupported(self, name: str, advice: str) -> FileError:
        return FileError(f"{self.file} has {name}={self.values[name]!r:.80}, which minidl does not support. {advice}")
