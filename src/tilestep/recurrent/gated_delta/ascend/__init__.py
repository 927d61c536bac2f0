"""The gated delta rule's update for Ascend."""
