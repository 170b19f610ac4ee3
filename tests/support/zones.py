"""Batches of the zone model, without a worker."""

from gyoji_scenarios.zones.maps import build_sampler
from gyoji_scenarios.zones.model import EpisodeBatch
from gyoji_scenarios.zones.params import ZonesParams


def start_batch(*variants, seeds=(0,)):
    """Return an episode for each of `seeds`, cycling through the parameter dicts `variants`."""
    samplers = [build_sampler(ZonesParams.parse(params), None) for params in variants]
    return EpisodeBatch(samplers, seeds)
