module manx-client-tests

go 1.19

require github.com/apache/openwhisk-wskdeploy v0.0.0-20220815044620-520cbbbffb6e

require github.com/anishathalye/porcupine v1.0.0
