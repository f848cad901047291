"""The tiers below the device's prefix cache: host memory, and a store that engines can share."""
