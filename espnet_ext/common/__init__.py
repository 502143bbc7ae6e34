"""What every other package uses: errors, files, options, models on disk, the hardware."""
