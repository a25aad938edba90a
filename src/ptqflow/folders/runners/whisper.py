"""Whisper's prompt: the tokens that tell its decoder the language and the task."""

from collections.abc import Callable

import numpy as np

from ptqflow.data.model_config.config import ModelConfig
from ptqflow.folders.runners.rules import FILE, Rules
from ptqflow.utils.errors import InputError, listing

# The configs of fine-tuned models name their language in English, and its token has only the code.
LANGUAGES = """afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az
bashkir:ba basque:eu belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my
cantonese:yue castilian:es catalan:ca chinese:zh croatian:hr czech:cs danish:da dutch:nl english:en
estonian:et faroese:fo finnish:fi flemish:nl french:fr galician:gl georgian:ka german:de greek:el
gujarati:gu haitian:ht hausa:ha hawaiian:haw hebrew:he hindi:hi hungarian:hu icelandic:is
indonesian:id italian:it japanese:ja javanese:jw kannada:kn kazakh:kk khmer:km korean:ko lao:lo
latin:la latvian:lv letzeburgesch:lb lingala:ln lithuanian:lt luxembourgish:lb macedonian:mk
malagasy:mg malay:ms malayalam:ml maltese:mt mandarin:zh maori:mi marathi:mr moldavian:ro
moldovan:ro mongolian:mn myanmar:my nepali:ne norwegian:no nynorsk:nn occitan:oc panjabi:pa
pashto:ps persian:fa polish:pl portuguese:pt punjabi:pa pushto:ps romanian:ro russian:ru sanskrit:sa
serbian:sr shona:sn sindhi:sd sinhala:si sinhalese:si slovak:sk slovenian:sl somali:so spanish:es
sundanese:su swahili:sw swedish:sv tagalog:tl tajik:tg tamil:ta tatar:tt telugu:te thai:th
tibetan:bo turkish:tr turkmen:tk ukrainian:uk urdu:ur uzbek:uz valencian:ca vietnamese:vi welsh:cy
yiddish:yi yoruba:yo"""
CODES = dict(pair.split(":") for pair in LANGUAGES.split()) | {"haitian creole": "ht"}


def is_whisper(config: ModelConfig) -> bool:
    return config.json.get("model_type") == "whisper"


def whisper_prompt(rules: Rules, first_logits: Callable[[], np.ndarray]) -> list[int]:
    """Return what follows the start token. `first_logits` runs the decoder on that token alone."""
    languages, tasks = rules.get("lang_to_id", dict, {}), rules.get("task_to_id", dict, {})
    language, task = rules.options.language or rules.get("language", str), rules.get("task", str)
    tokens: list[int | None]
    if language or task:
        tokens = [
            _id_of(language, languages) if language else None,
            _id_of(task or "transcribe", tasks),
        ]
    else:
        # Older configs list the prompt's tokens by position, with null for a detected language.
        tokens = [token for _, token in rules.get("forced_decoder_ids", list, [])] or [None]
    if tokens[0] is None and languages:
        ids = list(languages.values())
        tokens[0] = ids[first_logits()[ids].argmax()]
    if (no_timestamps := rules.get("no_timestamps_token_id", int)) != tokens[-1]:
        tokens.append(no_timestamps)
    return [token for token in tokens if token is not None]


def _id_of(name: str, ids: dict[str, int]) -> int:
    by_code = {key.strip("<|>"): token for key, token in ids.items()}
    code = name.lower().strip("<|>")
    if (code := CODES.get(code, code)) not in by_code:
        cure = f"Valid values: {listing(by_code, 120)}." if ids else "Leave the language unset."
        raise InputError(f"Whisper's {FILE} has no token for {name!r}.\n{cure}")
    return by_code[code]
