"""What each queue uses, may use and may take back."""
