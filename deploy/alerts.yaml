# Prometheus rules for the agent's metrics, which it serves at `agent.metrics_listen`.
groups:
  - name: manx-agent
    rules:
      - alert: ManxTargetMissed
        expr: manx_reported_latency_seconds > manx_latency_target_seconds
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.workload }} on {{ $labels.instance }} is missing its latency target."
          description: "Run `manx why` there to see whether Harvest work is the cause."
      - alert: ManxPressureNotRelieved
        expr: manx_pressure_ratio > 4
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.workload }} on {{ $labels.instance }} keeps waiting for {{ $labels.resource }}."
          description: "The guard has not cured this, so the cause is probably not Harvest work."
      - alert: ManxHarvestMostlyFrozen
        expr: rate(manx_harvest_restrained_seconds_total{state="frozen"}[10m]) > 0.5
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.workload }} on {{ $labels.instance }} is frozen most of the time."
          description: "It would finish sooner on another machine."
      - alert: ManxMemoryIsShort
        expr: increase(manx_guard_episodes_total{resource="memory"}[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: "Harvest work on {{ $labels.instance }} lost memory to {{ $labels.workload }}."
          description: "`manx why` says whether a job was killed."
      - alert: ManxAgentHasNotes
        expr: manx_agent_notes > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot do all that it is configured to."
          description: "`manx status` names each problem."
