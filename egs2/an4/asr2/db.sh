# shellcheck shell=bash
# The folder that holds etc/ and wav/, as in github.com/cmusphinx/an4. Left empty, it is cloned into downloads/.
export AN4=${AN4:-}
