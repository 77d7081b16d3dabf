"""The built-in methods, by the name that `--method` takes."""

from tar_ext.methods.base import ERM, Method
from tar_ext.methods.baselines.alignment import DANN, Coral
from tar_ext.methods.baselines.cit import CIT
from tar_ext.methods.baselines.community_dro import CommunityDRO
from tar_ext.methods.baselines.debiasing import GATDVD, GNM
from tar_ext.methods.baselines.eerm import EERM
from tar_ext.methods.baselines.flood import Flood
from tar_ext.methods.baselines.logit_adjustment import LogitAdjustment
from tar_ext.methods.baselines.propagation import Propagation
from tar_ext.methods.baselines.risks import IRM, KLDRO, GroupDRO, VREx
from tar_ext.methods.baselines.self_training import SelfTraining
from tar_ext.methods.baselines.srgnn import SRGNN
from tar_ext.methods.diffusion import Diffusion
from tar_ext.methods.stable import Stable, StableTAR
from tar_ext.methods.tar import TAR, PaperTAR

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        ERM,
        Diffusion,
        TAR,
        PaperTAR,
        Stable,
        StableTAR,
        IRM,
        VREx,
        GroupDRO,
        KLDRO,
        Coral,
        DANN,
        SRGNN,
        EERM,
        Flood,
        CIT,
        GNM,
        GATDVD,
        Propagation,
        SelfTraining,
        LogitAdjustment,
        CommunityDRO,
    )
}
