"""The JSON and Arrow codecs that the SDK and the service share. Not a public interface."""
