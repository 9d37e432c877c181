apiVersion: v1
kind: Service
metadata:
  {{- include "warmcell.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "warmcell.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8888, targetPort: http}
