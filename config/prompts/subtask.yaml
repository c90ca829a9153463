# The model names the step that the task calls for now, and acts on that step.
blend:
  subtask:
    weight: 0.3
    messages:
      - role: user
        stream: high_level
        content: ${task}
      - role: assistant
        stream: high_level
        content: ${subtask}
        target: true

  execution:
    weight: 0.7
    messages:
      - role: user
        stream: low_level
        content: ${subtask}
