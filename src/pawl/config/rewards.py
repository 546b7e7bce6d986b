"""The settings of one entry in `rewards`."""

from pawl.config.section import Section


class RewardConfig(Section):
    use: str
