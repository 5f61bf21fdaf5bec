"""What SmolVLA, pi0 and pi0.5 share: a vision-language model that conditions a flow-matching expert."""
