# As subtask.yaml, and the model also keeps notes on its progress and answers questions.
blend:
  subtask:
    weight: 0.25
    messages:
      - role: user
        stream: high_level
        content: ${task}
      - role: assistant
        stream: high_level
        content: ${subtask}
        target: true

  execution:
    weight: 0.45
    messages:
      - role: user
        stream: low_level
        content: ${subtask}

  # It needs a completed subtask. From the task alone, it could not be told from the first branch.
  memory:
    weight: 0.15
    bindings:
      previous_memory: nth_prev(style=memory)
      completed_subtask: nth_prev(style=subtask)
    messages:
      - role: user
        stream: high_level
        content: ${task}
      - role: assistant
        stream: high_level
        content: "Previous memory: ${previous_memory}"
        if_present: previous_memory
      - role: user
        stream: high_level
        content: "Completed subtask: ${completed_subtask}"
      - role: assistant
        stream: high_level
        content: ${memory}
        target: true

  # It names no camera, so it draws among those that the model sees.
  vqa:
    weight: 0.15
    messages:
      - role: user
        stream: high_level
        content: ${vqa_query}
      - role: assistant
        stream: high_level
        content: ${vqa}
        target: true
