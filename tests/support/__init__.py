"""What tests share: model builders, independent readers, and ways to run the command."""
