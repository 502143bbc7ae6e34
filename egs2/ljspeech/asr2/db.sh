# shellcheck shell=bash
# A copy of the units: train/, dev/ and test/, each with text, utt2dur and units.{hubert,cpc,vqvae}.xz.
# Left empty, they are downloaded into downloads/. They are for non-commercial use only (CC BY-NC 4.0).
export LJSPEECH_UNITS=${LJSPEECH_UNITS:-}
