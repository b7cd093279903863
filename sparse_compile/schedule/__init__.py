"""The one schedule of denoising steps, which every host follows."""
