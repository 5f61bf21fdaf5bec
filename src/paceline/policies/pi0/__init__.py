"""pi0 (Black et al., 2024) and pi0.5 (Physical Intelligence, 2025)."""
