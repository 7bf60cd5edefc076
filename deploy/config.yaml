# The --config file of the router and the workers in compose.yaml: any flag, without its dashes.
model: ibm-granite/granite-3.1-1b-a400m-instruct
host: 0.0.0.0
probe-port: 8101
prefill-at: prefill:8100
decode-at: decode:8100
drain-seconds: 30 # keep it below stop_grace_period
