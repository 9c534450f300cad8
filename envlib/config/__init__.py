"""Every config key, defined once. The descriptions feed `--help` and `docs/config.md`."""

from envlib.config.environment import (
    APIServerConfig,
    BaseEnvConfig,
    Shaping,
    as_name,
    mutable_keys,
    public_settings,
)
from envlib.config.fields import (
    API_PORT,
    INFERENCE_PORT,
    LOOPBACK,
    MUTABLE_ON_RESUME,
    AnyCase,
    Device,
    Dtype,
    Host,
    Listed,
    Section,
    ServerUrl,
    loopback_url,
    url_of,
)
from envlib.config.run import CONFIG_FORMAT, RunConfig, WandbConfig
from envlib.config.servers import ApiConfig, InferenceConfig, ServerConfig
from envlib.config.teacher import TeacherConfig
from envlib.config.trainer import Aggregation, Algorithm, Estimator, ImportanceSampling, TrainerConfig

__all__ = [
    "API_PORT",
    "CONFIG_FORMAT",
    "INFERENCE_PORT",
    "LOOPBACK",
    "MUTABLE_ON_RESUME",
    "APIServerConfig",
    "Aggregation",
    "Algorithm",
    "AnyCase",
    "ApiConfig",
    "BaseEnvConfig",
    "Device",
    "Dtype",
    "Estimator",
    "Host",
    "ImportanceSampling",
    "InferenceConfig",
    "Listed",
    "RunConfig",
    "Section",
    "ServerConfig",
    "ServerUrl",
    "Shaping",
    "TeacherConfig",
    "TrainerConfig",
    "WandbConfig",
    "as_name",
    "loopback_url",
    "mutable_keys",
    "public_settings",
    "url_of",
]
