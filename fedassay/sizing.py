"""How large a study's model and job are, from the study alone. Only a factory loads torch."""

from dataclasses import dataclass

from fedassay.study import Study

KERNEL = 3
_PROCESS_BYTES = 0.45e9


@dataclass(frozen=True)
class Layer:
    """A convolution's `inputs` and `outputs` are its channels."""

    inputs: int
    outputs: int
    convolution: bool = False

    @property
    def parameters(self) -> int:
        return (self.inputs * (KERNEL**2 if self.convolution else 1) + 1) * self.outputs


def layers(study: Study) -> list[Layer]:
    """The model's layers in order. Pooling halves the image after each convolution."""
    found, inputs = [], study.inputs
    if study.model.kind == "cnn" and study.image:
        channels, height, width = study.image
        for outputs in study.model.channels:
            found.append(Layer(channels, outputs, convolution=True))
            channels, height, width = outputs, height // 2, width // 2
        inputs = channels * height * width
    hidden = () if study.model.kind == "linear" else study.model.hidden
    for outputs in (*hidden, study.outputs):
        found.append(Layer(inputs, outputs))
        inputs = outputs
    return found


def parameter_count(study: Study) -> int:
    if study.model.factory:
        from fedassay.factories import own_model

        return sum(each.numel() for each in own_model(study).parameters() if each.requires_grad)
    return sum(layer.parameters for layer in layers(study))


def direction_shape(study: Study) -> tuple[int, int]:
    return len(study.stretches), study.valuation.sketch or parameter_count(study)


def trajectory_bytes(study: Study) -> int:
    return 4 * study.training.rounds * (len(study.sites) + 1) * parameter_count(study)


def request_bytes(study: Study) -> int:
    """A bound on the arrays in one request from the coordinator, signatures included."""
    rounds, sites = study.training.rounds, len(study.sites)
    return trajectory_bytes(study) + 4 * parameter_count(study) + 64 * rounds * sites


def reply_bytes(study: Study) -> int:
    return 4 * parameter_count(study) + 8 * (study.training.rounds + 1) * len(study.sites)


def memory_needs(study: Study, workers: int) -> dict[str, float]:
    """Bytes that a simulation needs at its peak, by what would lower each part.

    The multiples count the copies that the parties, Flower and Ray hold at once.
    """
    records = sum(party.records for party in study.parties.values())
    scored, width = direction_shape(study)
    return {
        "run on fewer cores": _PROCESS_BYTES * (4 + workers),
        "lower `records`, or use fewer features": records * (8 * study.inputs + 400),
        "lower [training] rounds, or [model] hidden": 12 * trajectory_bytes(study),
        "set [valuation] checkpoints or sketch": 8 * scored * width * (6 + 2 * workers),
    }
