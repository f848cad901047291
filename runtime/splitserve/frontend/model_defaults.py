"""`--sampling-defaults model`: the sampling that a model's makers recommend, in its generation_config.json."""

import logging
from typing import Any

import msgspec

from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import read_fields
from splitserve.frontend.sampling import SamplingFields
from splitserve.protocol.messages import FrontendBundle

logger = logging.getLogger(__name__)

FILE = "generation_config.json"
NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_model_defaults(bundle: FrontendBundle) -> dict[str, Any]:
    if bundle.options.sampling_defaults != "model" or FILE not in bundle.files:
        return {}
    try:
        settings = msgspec.json.decode(bundle.files[FILE], type=dict[str, Any])
        given = {name: settings[name] for name in NAMES if settings.get(name) is not None}
        fields = read_fields(given, SamplingFields)
    except (msgspec.DecodeError, BadRequestError) as error:
        logger.warning("Taking no sampling defaults from the model's %s: %s", FILE, error)
        return {}
    fields.top_k = fields.top_k or -1  # transformers writes 0 for no limit
    return {name: getattr(fields, name) for name in given}
